"""A private network of hosts, each a network namespace that ends with its process."""

import itertools
import os
import random
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.components import MissingComponentError
from harness.process import Process
from harness.programs import program

# Mounts each pair of arguments before `--`, and runs the rest, for which a name may have several
# lines in /etc/hosts.
MOUNT_AND_RUN = """
mount -t tmpfs tmpfs /run
while [ "$1" != -- ]; do
    case $2 in /run/*) mkdir -p "$2" ;; esac
    mount --bind "$1" "$2"
    shift 2
done
shift
RESOLV_MULTI=on exec "$@"
"""


class Namespace(Process):
    """It ends by itself, and takes its links with it, whatever becomes of its owner."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, ["unshare", "--net", "sh", "-c", "echo made; exec sleep 1800"])

    def _await_start(self) -> None:
        self.wait_for(self.output, "a network namespace")

    @property
    def entrance(self) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]


@dataclass(frozen=True)
class Host:
    """It has no route out of its network, and knows only the names in the file `hosts`."""

    ip: str
    namespace: Namespace

    @property
    def hosts(self) -> Path:
        """Its /etc/hosts. This is a mount, so write to the file and do not replace it."""
        return self.namespace.folder / "hosts"

    def command(self, *words: str | Path, run: Mapping[str, Path] | None = None) -> list[str]:
        """Runs `words` there. `run` maps paths under its own /run to the folders seen at them."""
        mounts = {
            "/etc/hosts": self.hosts,
            "/etc/nsswitch.conf": self.namespace.folder / "nsswitch.conf",
            **{f"/run/{path}": folder for path, folder in (run or {}).items()},
        }
        pairs = [word for target, source in mounts.items() for word in (str(source), target)]
        shell = ["unshare", "--mount", "sh", "-ec", MOUNT_AND_RUN, "sh"]
        return [*self.namespace.entrance, *shell, *pairs, "--", *map(str, words)]


class Network(ExitStack[None]):
    """This machine joins it as `ip`, in a free /24 of the range that is set aside for tests."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        if os.geteuid() != 0:
            raise MissingComponentError("making network namespaces needs root")
        self._folder = folder
        self._numbers = itertools.count(2)
        self._prefix = _free_prefix()
        self.ip = f"{self._prefix}.1"
        self._switch = self.enter_context(Namespace(folder / "switch"))
        try:
            _ip(self._switch.entrance, "link add name switch up type bridge")
            self._plug([], f"tidegate{self._switch.pid}", 1)
        except BaseException:
            self.close()
            raise

    def host(self) -> Host:
        number = next(self._numbers)
        namespace = self.enter_context(Namespace(self._folder / f"host-{number}"))
        _ip(namespace.entrance, "link set dev lo up")
        self._plug(namespace.entrance, "eth0", number)
        host = Host(f"{self._prefix}.{number}", namespace)
        host.hosts.touch()
        (namespace.folder / "nsswitch.conf").write_text("hosts: files\n")
        return host

    def _plug(self, entrance: list[str], link: str, number: int) -> None:
        _ip(
            entrance,
            f"link add name {link} type veth peer name port{number} netns {self._switch.pid}",
            f"address add {self._prefix}.{number}/24 dev {link}",
            f"link set dev {link} up",
        )
        _ip(self._switch.entrance, f"link set dev port{number} master switch up")


def _free_prefix() -> str:
    for third in random.SystemRandom().sample(range(256), 20):
        block = f"198.18.{third}.0/24"
        routes = _ip([], f"route show root {block}", f"route show match {block}").splitlines()
        if all(route.startswith("default") for route in routes):
            return f"198.18.{third}"
    raise MissingComponentError("this machine already has routes to 198.18.0.0/16")


def _ip(entrance: list[str], *commands: str) -> str:
    command = [*entrance, str(program("ip")), "-batch", "-"]
    result = subprocess.run(command, input="\n".join(commands), capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"ip {commands} failed: {result.stderr}")
    return result.stdout

"""A running `tidegate serve`."""

import json
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import files, metrics
from harness.address import HOST, Address
from harness.components import binary
from harness.process import Process
from harness.waiting import PATIENCE
from harness.web import answers

ANY_PORTS = {service: f"{HOST}:0" for service in ("http", "grpc", "metrics")}
LISTENING = re.compile(r"^listening endpoint=(\S+) http=(\S+) grpc=(\S+) metrics=(\S+)\n", re.M)
LISTENING_ADMIN = re.compile(r"^listening admin=(\S+)\n", re.M)
LISTENING_JOIN = re.compile(r"^listening join=(\S+)\n", re.M)
ADMIN_TOKEN_VARIABLE = "TIDEGATE_ADMIN_TOKEN"


class Gateway(Process):
    """Runs from `flags` alone, or from a `config` given as a mapping or as the file's bytes.

    Unless the configuration says otherwise it listens on free ports, the admin port included.
    `start` returns once it listens, which is before it is ready. It has an admin token only if
    `env` gives one.
    """

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any] | bytes | None = None,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        program: Path | None = None,
    ) -> None:
        self.config_file = folder.resolve() / "tidegate.toml"
        if config is None:
            source = [word for name, port in ANY_PORTS.items() for word in (f"--{name}", port)]
        else:
            source = ["--config", str(self.config_file)]
        if not _names_admin_port(config, flags):
            source += ["--admin", f"{HOST}:0"]
        command: list[str | Path] = [program or binary("tidegate"), "serve", *source, *flags]
        super().__init__(folder, command, {ADMIN_TOKEN_VARIABLE: None, **(env or {})})
        if config is not None:
            self.configure(config)

    def configure(self, config: Mapping[str, Any] | bytes) -> None:
        files.replace(self.config_file, config if isinstance(config, bytes) else to_toml(config))

    def _await_start(self) -> None:
        # The admin port's line comes after those of all endpoints.
        self.wait_for(lambda: LISTENING_ADMIN.search(self.output()), "the gateway to listen")

    @property
    def admin_address(self) -> str:
        return str(LISTENING_ADMIN.findall(self._announced())[0])

    @property
    def join_address(self) -> str:
        found = self.wait_for(lambda: LISTENING_JOIN.findall(self._announced()), "the join port")
        return str(found[0])

    @property
    def endpoints(self) -> dict[str, Address]:
        return {name: Address(*ports) for name, *ports in LISTENING.findall(self._announced())}

    def _announced(self) -> str:
        """Its output, with a port on all interfaces given as on loopback."""
        return self.output().replace("=0.0.0.0:", f"={HOST}:")

    @property
    def address(self) -> Address:
        """The first endpoint."""
        return next(iter(self.endpoints.values()))

    def is_ready(self) -> bool:
        return answers(self.address.http, "/v2/health/ready")

    def await_ready(self) -> None:
        self.wait_for(self.is_ready, "the gateway to be ready")

    def stop(self) -> None:
        """It saves its state and history, and finishes its trace, on the way."""
        self.signal(signal.SIGTERM)
        if self.wait() != 0:
            raise RuntimeError(f"the gateway did not stop cleanly:\n{self.log()}")

    def await_stored(self, text: str) -> None:
        """What it learns by itself is saved a moment later, and only then outlasts SIGKILL."""
        self.wait_for(
            lambda: any(text in path.read_text() for path in self.folder.glob("*.state.json")),
            f"'{text}' in the state file",
        )

    def has_model(self, name: str, version: str = "") -> bool:
        versions = f"/versions/{version}" if version else ""
        return answers(self.address.http, f"/v2/models/{name}{versions}/ready")

    def metric(self, name: str, **labels: str) -> float:
        return metrics.total(self.address.metrics, name, **labels)

    def is_up(self, backend: Address) -> bool:
        return self.metric("tidegate_backend_up", backend=backend.grpc) == 1


def check(config_file: Path) -> subprocess.CompletedProcess[str]:
    """Runs `tidegate check`."""
    command: list[str | Path] = [binary("tidegate"), "check", "--config", config_file]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def _names_admin_port(config: Mapping[str, Any] | bytes | None, flags: Sequence[str]) -> bool:
    in_file = isinstance(config, Mapping) and "listen" in config.get("admin", {})
    return in_file or any(flag.partition("=")[0] == "--admin" for flag in flags)


def one_pool(*backends: Address, **settings: object) -> dict[str, Any]:
    """A configuration with these backends in the pool `main`. `settings` go into that pool."""
    return {"pools": {"main": {"backends": [backend.grpc for backend in backends], **settings}}}


def to_toml(config: Mapping[str, Any]) -> str:
    config = {"endpoints": {"main": ANY_PORTS}, **config}
    return "".join(
        f"[{table}]\n" + "".join(f"{_pair(*entry)}\n" for entry in entries.items())
        for table, entries in config.items()
    )


def _pair(key: str, value: object) -> str:
    return f"{json.dumps(key)} = {toml_value(value)}"


def toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pair(*entry) for entry in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(toml_value(item) for item in value) + "]"
    # TOML has no surrogate escapes.
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)

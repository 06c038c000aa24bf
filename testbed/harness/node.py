"""A running `tidegate join`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.components import binary
from harness.process import Process

JOINED = re.compile(r'the node has joined gateway="\S+" name="(\S+)"')
NO_PROXIES = dict.fromkeys(["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"])


class Node(Process):
    """`start` does not wait for it to join. `prefix` is a command that runs it."""

    def __init__(
        self,
        folder: Path,
        flags: Sequence[str | Path],
        env: Mapping[str, str | None] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        command = [*prefix, binary("tidegate"), "join", *flags]
        super().__init__(folder, command, {**NO_PROXIES, **(env or {})})

    @property
    def name(self) -> str:
        """As the gateways know it. Waits until it has joined one."""
        return str(self.wait_for(lambda: JOINED.findall(self.log()), "the node to join")[-1])

"""A running `testbed wan`: an emulated wide-area path to one port."""

import re
from pathlib import Path

from harness.components import binary
from harness.process import Process

LISTENING = re.compile(r"^listening wan=(\S+)\n", re.M)


class Wan(Process):
    """Its connections share `mbits` a second each way. `address` and `target` are `host:port`."""

    def __init__(
        self,
        folder: Path,
        target: str,
        round_trip_ms: int = 0,
        jitter_ms: int = 0,
        mbits: int | None = None,
    ) -> None:
        flags = [f"--round-trip={round_trip_ms}", f"--jitter={jitter_ms}"]
        if mbits is not None:
            flags.append(f"--bandwidth={mbits}")
        super().__init__(folder, [binary("testbed"), "wan", target, *flags])

    def _await_start(self) -> None:
        self.wait_for(lambda: LISTENING.search(self.output()), "the path to listen")

    @property
    def address(self) -> str:
        return str(LISTENING.findall(self.output())[0])

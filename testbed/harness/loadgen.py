"""Any `loadgen` command, as a process that a test can watch, signal and wait for."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from harness.components import binary
from harness.process import Process

RESULT = "result.json"


class Loadgen(Process):
    """Relative paths in `arguments` start at its folder. `wrapper` goes before the program."""

    def __init__(
        self,
        folder: Path,
        arguments: Sequence[object],
        env: Mapping[str, str | None] | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        command: list[str | Path] = [*wrapper, binary("loadgen"), *map(str, arguments)]
        super().__init__(folder, command, {"LOADGEN_TOKEN": None, **(env or {})})

    def finish(self, status: int = 0) -> Self:
        """Waits for it to exit with this status."""
        if (actual := self.wait()) != status:
            raise AssertionError(f"exit status {actual}, not {status}:\n{self.said()}")
        return self

    def said(self) -> str:
        return self.output() + self.log()

    @property
    def result(self) -> dict[str, Any]:
        """What `--json result.json` wrote."""
        return dict(json.loads((self.folder / RESULT).read_text()))

    @property
    def level(self) -> dict[str, Any]:
        """The result's only level."""
        (level,) = self.result["levels"]
        return dict(level)

    def await_listening(self) -> str:
        """A coordinator's address."""
        line = re.compile(r"^listening coordinator=(\S+)\n", re.M)
        return self.wait_for(lambda: line.search(self.output()), "the coordinator to listen")[1]

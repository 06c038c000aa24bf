"""Holds requests inside a fixture model, so that a test need not guess how long things take."""

from pathlib import Path
from typing import Self

from harness.waiting import wait_until


class Gate:
    """A request that carries `parameters` stops in its model until the gate opens.

    Leaving a `with` block opens it, so that a failed test leaves no model stuck.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "arrivals").touch()
        self._folder = folder
        self.parameters = {"gate": str(folder)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.open()

    def arrivals(self) -> list[int]:
        """For each time that a request came here, the process id of its server."""
        return [int(line) for line in (self._folder / "arrivals").read_text().split()]

    def await_arrivals(self, count: int = 1) -> list[int]:
        wait_until(lambda: len(self.arrivals()) >= count, f"{count} requests to reach the gate")
        return self.arrivals()

    def open(self) -> None:
        (self._folder / "open").touch()

    def open_for(self, server_pid: int) -> None:
        (self._folder / f"open-{server_pid}").touch()

"""A child process in a group of its own, with its output in files."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from harness.waiting import PATIENCE, wait_until

T = TypeVar("T")


class Process:
    """Starts on `with` or `start()`. Leaving the block ends the process and all its children.

    `env` adds to this process's environment. A value of `None` takes a variable out.
    """

    def __init__(
        self,
        folder: Path,
        command: Sequence[str | Path],
        env: Mapping[str, str | None] | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._command = command
        merged = {**os.environ, **(env or {})}
        self._env = {name: value for name, value in merged.items() if value is not None}
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> Self:
        """Starts the process, or restarts it, and returns once it serves."""
        self.kill()
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("a") as err:
            self._child = subprocess.Popen(
                self._command,
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                process_group=0,
            )
        try:
            self._await_start()
        except BaseException:
            self.kill()
            raise
        return self

    def _await_start(self) -> None:
        """Subclasses block here until their program serves."""

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def output(self) -> str:
        return (self.folder / "stdout").read_text(errors="replace")

    def log(self) -> str:
        return (self.folder / "stderr").read_text(errors="replace")

    def signal(self, number: signal.Signals) -> None:
        """Signals the process alone, without its children."""
        self._started().send_signal(number)

    def wait(self, timeout: float = PATIENCE) -> int:
        return self._started().wait(timeout)

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        """Like `wait_until`, but fails at once, with the log, if the process exits."""

        def check() -> T | None:
            if not self.running:
                raise RuntimeError(f"{self._command[0]} exited before {what}:\n{self.log()}")
            return condition()

        return wait_until(check, f"{what} (see {self.folder})")

    def kill(self) -> None:
        """Ends the whole process group. Children may outlive a leader that has already exited."""
        if self._child is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._child = None

    def _started(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            raise RuntimeError(f"{self._command[0]} is not started")
        return self._child

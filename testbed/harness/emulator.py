"""A running `tidegate-emulator`."""

from collections.abc import Sequence
from pathlib import Path

from harness.address import free_address
from harness.components import binary
from harness.process import Process


class Emulator(Process):
    """Serves all its models unless `models` names some. It keeps its ports when restarted."""

    def __init__(
        self, folder: Path, profile: str = "instant", gpus: int = 1, models: Sequence[str] = ()
    ) -> None:
        self.address = free_address()
        command: list[str | Path] = [
            binary("tidegate-emulator"),
            f"--profile={profile}",
            f"--gpus={gpus}",
            *(f"--model={name}" for name in models),
            f"--http={self.address.http}",
            f"--grpc={self.address.grpc}",
            f"--metrics={self.address.metrics}",
        ]
        super().__init__(folder, command)

    def _await_start(self) -> None:
        self.wait_for(lambda: "listening " in self.output(), "the emulator to listen")

"""Makes a model fail on demand. The other half is in `harness.triton`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb

STICKY = "CUDA error: device-side assert triggered"


class Marker:
    """A file in the server's repository. While it exists, every request fails with its text."""

    def __init__(self, args: Mapping[str, str]) -> None:
        # Despite its name, this is the model's own folder.
        self._path = Path(args["model_repository"]).parent / ".fault"

    def text(self) -> str | None:
        try:
            # Asked for every batch, and an exception costs several times as much.
            return self._path.read_text() if os.access(self._path, os.F_OK) else None
        except FileNotFoundError:
            return None

    def poison(self) -> None:
        """In one step, since the server's other models are reading it."""
        partial = self._path.with_name(f".fault-{os.getpid()}")
        partial.write_text(STICKY)
        partial.replace(self._path)


def failure(text: str) -> Any:
    return pb.InferenceResponse(error=pb.TritonError(text))

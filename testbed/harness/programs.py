"""Third-party servers and tools, from `scripts/setup cluster` or the system's own packages."""

import shutil
from pathlib import Path

from harness.components import CACHE, MissingComponentError


def program(name: str) -> Path:
    found = shutil.which(name, path=CACHE / "cluster/bin") or shutil.which(name)
    if found is None:
        raise MissingComponentError(f"{name} is not installed: see docs/testing.md")
    return Path(found)

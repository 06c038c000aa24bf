"""One folder of testbed/releases."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.components import ROOT

RELEASES = ROOT / "testbed/releases"


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs"

    @property
    def stored(self) -> Path:
        return self.folder / "stored"

    def names(self, kind: str) -> list[str]:
        return (self.folder / "names" / f"{kind}.txt").read_text().splitlines()

    def pin_names(self, kind: str, names: Iterable[str]) -> None:
        self._write(f"names/{kind}.txt", "\n".join(sorted(names)))

    def gone(self, kind: str, today: set[str]) -> list[str]:
        return [name for name in self.names(kind) if name not in today]

    def meaning(self, name: str) -> Any:
        """What the release itself made of its `state` or its `scenario`."""
        return json.loads((self.folder / "meanings" / f"{name}.json").read_text())

    def pin_meaning(self, name: str, value: object) -> None:
        self._write(f"meanings/{name}.json", json.dumps(value, indent=1))

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{text}\n")


def releases() -> list[Release]:
    return [Release(folder) for folder in sorted(RELEASES.iterdir()) if folder.is_dir()]

"""Models that write down what they receive, so that a test can judge a client's requests."""

import json
from pathlib import Path
from typing import Any

from harness.models import SOURCES, Model, python_backend, tensor


class Journal:
    """An entry has `id`, `parameters`, `sequence`, `starts`, `ends`, and `inputs` as lists."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self.clear()

    def model(self, name: str, *inputs: dict[str, Any], **config: object) -> Model:
        """It takes batches of up to 8 rows, and its output `ZERO` is one 0 for each."""
        usual = {"max_batch_size": 8, "input": inputs, "output": [tensor("ZERO", "INT32", 1)]}
        settings = {**python_backend(log=self._log), **usual, **config}
        return Model(name, json.loads(json.dumps(settings)), SOURCES / "journal.py")

    def clear(self) -> None:
        self._log.write_text("")

    def entries(self) -> list[dict[str, Any]]:
        *whole_lines, _ = self._log.read_text().split("\n")
        return [json.loads(line) for line in whole_lines]

    def values(self, name: str) -> list[Any]:
        """One input of each request."""
        return [entry["inputs"][name] for entry in self.entries()]

"""A result's JSON file, from which its page and its plot can be made again."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from bench.result import Figure, Plot, Result, Sample, Target

FORMAT_VERSION = 1


def write(path: Path, result: Result, context: Mapping[str, str]) -> None:
    """Each entry of a list gets one line, however large it is."""

    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    def lines(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(compact, value)) + "\n ]"
        return compact(value)

    data = {"format_version": FORMAT_VERSION, "name": path.stem, **context}
    data |= dataclasses.asdict(result)
    data["method"] = "\n\n".join(" ".join(part.split()) for part in result.method.split("\n\n"))
    entries = (f" {compact(key)}: {lines(value)}" for key, value in data.items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def read(path: Path) -> tuple[Result, dict[str, str]]:
    """The result, and the context that it was written with."""
    data = json.loads(path.read_text())
    if (version := data.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}")
    del data["name"]
    data["samples"] = [Sample(**sample) for sample in data["samples"]]
    data["figures"] = [
        Figure(**{**figure, "target": figure["target"] and Target(**figure["target"])})
        for figure in data["figures"]
    ]
    # Early files of this version have none.
    data["plots"] = [Plot(**plot) for plot in data.get("plots", [])]
    result = Result(**{field.name: data.pop(field.name) for field in dataclasses.fields(Result)})
    return result, data

"""The chart's values, as its schema names them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def values(chart: Path) -> set[str]:
    """Such as `pools.*.gpu.count`, and `gateway.logFormat=json` for each choice."""
    schema = json.loads((chart / "values.schema.json").read_text())

    def below(node: Any, path: str) -> Iterator[str]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from below(schema["definitions"][node["$ref"].rpartition("/")[2]], path)
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from below(child, f"{path}.{name}")
        yield from (f"{path}={choice}" for choice in node.get("enum", []))
        yield from below(node.get("additionalProperties"), f"{path}.*")
        yield from below(node.get("items"), f"{path}[]")
        for form in (*node.get("oneOf", []), *node.get("anyOf", []), *node.get("allOf", [])):
            yield from below(form, path)

    return {path.removeprefix(".") for path in below(schema, "")}

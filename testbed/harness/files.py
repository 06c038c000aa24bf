"""Writing files that a running gateway watches."""

from pathlib import Path


def replace(path: Path, contents: str | bytes) -> Path:
    """Replaces the file in one step, so that nothing reads half of it."""
    partial = path.with_name(f".{path.name}.new")
    partial.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return partial.replace(path)

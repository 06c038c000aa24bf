"""Writing files that a running gateway watches."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


def replace(path: Path, contents: str | bytes) -> Path:
    """Replaces the file in one step, so that nothing reads half of it."""
    partial = path.with_name(f".{path.name}.new")
    partial.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return partial.replace(path)


def project(folder: Path, contents: Mapping[str, str | bytes]) -> Path:
    """Writes or replaces a folder's files as a kubelet does: through the symbolic link `..data`."""
    folder.mkdir(exist_ok=True)
    data, link = folder / "..data", folder / "..data_tmp"
    old = data.resolve() if data.exists() else None
    new = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in contents.items():
        replace(new / name, content)
    link.symlink_to(new.name)
    link.replace(data)
    for name in contents:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if old is not None:
        shutil.rmtree(old)
    return folder

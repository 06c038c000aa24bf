"""Follows docs/tutorial.md in one shell, as a reader would, with free ports in place of its own.

Each `sh` block is run. A `text` block after it is what it must print; without one, that is nothing.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import astuple
from pathlib import Path

from harness import components
from harness.address import free_address, split
from harness.programs import program
from harness.waiting import PATIENCE, wait_until

PAGE = components.ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
PORT = re.compile(r"\b[89]0\d\d\b")
# These only look, and may look before a reload or a flood has taken effect. A reader looks again.
LOOKS = re.compile(r"(?:(?:tidegate (?:status|tenant list|usage)|infer )[^\n]*\n)+")

# The page relies on the gateway's default ports, which only flags can move.
TIDEGATE = """#!/bin/sh
case $1 in
serve | check) set -- "$@" --http 127.0.0.1:8000 --grpc 127.0.0.1:8001 \\
    --metrics 127.0.0.1:8002 --admin 127.0.0.1:8003 ;;
*) set -- "$@" --admin http://127.0.0.1:8003 ;;
esac
exec "$TIDEGATE" "$@"
"""


def port_mover():
    """Replaces the page's ports in a text. Neighbours stay neighbours; other ports are an error."""
    ports = {}
    for first in (8000, 8003, 9000, 9010):
        for offset, address in enumerate(astuple(free_address())):
            ports[str(first + offset)] = str(split(address)[1])
    return lambda text: PORT.sub(lambda port: ports[port[0]], text)


def shows(shown, printed):
    """`…` is any text within a line, or alone any lines. Columns may have other widths."""
    pattern = ""
    for line in _lines(shown):
        pieces = map(re.escape, line.split("…"))
        pattern += r"(?:.*\n)*" if line == "…" else ".*".join(pieces) + r"\n"
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))) is not None


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


class Shell:
    """One bash, whose variables, functions and jobs last from block to block."""

    def __init__(self, folder: Path, env):
        self._output, self._done = folder / "output", folder / "done"
        self._home = folder / "home"
        self._home.mkdir()
        self._bash = subprocess.Popen(
            ["bash", "-e"], stdin=subprocess.PIPE, cwd=self._home, env=env, process_group=0
        )

    def run(self, commands):
        self._done.unlink(missing_ok=True)
        script = f"{{\n{commands}}} < /dev/null > '{self._output}' 2>&1\n: > '{self._done}'\n"
        self._bash.stdin.write(script.encode())
        self._bash.stdin.flush()
        wait_until(lambda: self._done.exists() or self._bash.poll() is not None, commands)
        assert self._done.exists(), f"{commands}failed:\n{self._output.read_text()}"
        return self._output.read_text()

    def close(self):
        for log in self._home.glob("*.log"):
            print(f"--- end of {log}\n{log.read_text(errors='replace')[-1000:]}")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()


def test_the_tutorial_prints_what_it_shows(tmp_path):
    components.triton_home()
    move_ports = port_mover()
    programs = tmp_path / "bin"
    programs.mkdir()
    for path in (components.binary("loadgen"), program("curl"), program("openssl")):
        (programs / path.name).symlink_to(path)
    (programs / "tidegate").write_text(move_ports(TIDEGATE))
    (programs / "tidegate").chmod(0o755)
    env = {
        "PATH": f"{programs}:{components.ROOT / 'testbed/bin'}:{os.environ['PATH']}",
        "TIDEGATE": components.binary("tidegate"),
    }
    page = move_ports(PAGE.read_text())
    blocks = BLOCK.findall(page)
    assert 2 * sum(1 + bool(shown) for _, shown in blocks) == page.count("```"), "a block is unread"

    with contextlib.closing(Shell(tmp_path, env)) as shell:
        for commands, shown in blocks:
            deadline = time.monotonic() + (PATIENCE if LOOKS.fullmatch(commands) else 0)
            while not shows(shown, printed := shell.run(commands)):
                assert time.monotonic() < deadline, f"{commands}printed:\n{printed}not:\n{shown}"
                time.sleep(0.2)

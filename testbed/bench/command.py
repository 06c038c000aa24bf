"""Samples from a `testbed` subcommand that measures by itself.

With `--json` it prints a line for each repeat: {"case": ..., "subject": ..., "values": {...}}.
"""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from bench.run import Run
from harness.components import binary
from harness.process import Process

# A guard against hanging.
LONGEST_SECONDS = 3600


@dataclass(frozen=True)
class Line:
    case: str
    subject: str
    values: dict[str, float]


def read(
    run: Run, *words: object, judges_itself: bool = False, env: Mapping[str, str] | None = None
) -> list[Line]:
    """Runs `testbed WORDS --json`.

    One that `judges_itself` prints its lines and then exits with 1 if it missed a target, which is
    a result like any other.
    """
    arguments = [*map(str, words), "--json"]
    shown = shlex.join([*map("=".join, (env or {}).items()), "testbed", *arguments])
    with Process(run.lab.path("testbed"), [binary("testbed"), *arguments], env) as process:
        status = process.wait(LONGEST_SECONDS)
    output = process.output().splitlines()
    if not output or status not in ((0, 1) if judges_itself else (0,)):
        raise RuntimeError(
            f"`{shown}` printed {len(output)} lines and exited with {status}:\n{process.log()}"
        )
    if status == 0:
        run.note(f"Measured by `{shown}`.")
    else:
        run.note(f"Measured by `{shown}`, which failed its own check.")
    return [Line(**json.loads(line)) for line in output]

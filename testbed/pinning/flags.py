"""The programs' subcommands, flags and flags' choices, each as the words that a user types."""

import re
import subprocess
from collections.abc import Iterable, Iterator

from harness.components import binary
from harness.waiting import PATIENCE

PROGRAMS = ("tidegate", "loadgen", "tidegate-emulator")
# Accepted for perf_analyzer's sake, and left out of the help.
HIDDEN = (
    "-a",
    "--async",
    "--sync",
    "--service-kind=triton",
    "--shared-memory=none",
    "--output-shared-memory-size",
    "--ssl-https-client-certificate-type=PEM",
    "--ssl-https-private-key-type=PEM",
)
UNLISTED = (
    "loadgen -m",
    *(f"loadgen {command} {flag}" for command in ("run", "coordinate") for flag in HIDDEN),
    *(f"tidegate serve --log-level={level}" for level in ("error", "warn", "info", "debug")),
)
REFUSAL = re.compile(r"unexpected argument|unrecognized subcommand|invalid value")


def listed() -> set[str]:
    return {*UNLISTED, *(entry for program in PROGRAMS for entry in _from_help(program))}


def refused(entries: Iterable[str]) -> list[str]:
    """It asks the parser, since a flag that has become a hidden alias still works."""
    # The flag may take the first --help as its value. The second still keeps it from running.
    return [entry for entry in entries if REFUSAL.search(_said(f"{entry} --help --help"))]


def _from_help(command: str) -> Iterator[str]:
    text = _said(f"{command} -h")
    subcommands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\S+)", subcommands, re.M):
        if name != "help":
            yield f"{command} {name}"
            yield from _from_help(f"{command} {name}")
    for option in re.split(r"^ {2,6}(?=-)", text, flags=re.M)[1:]:
        names = re.split(r"(?<!,)[\s.]", option)[0].split(", ")
        choices = [f"{names[-1]}={choice}" for choice in _noted("possible values", option)]
        for flag in (*names, *_noted("alias(?:es)?", option), *choices):
            yield f"{command} {flag}"


def _noted(label: str, option: str) -> list[str]:
    return " ".join(re.findall(rf"\[{label}: (.*?)\]", option, re.S)).replace(",", " ").split()


def _said(command: str) -> str:
    program, *words = command.split()
    result = subprocess.run(
        [binary(program), *words], capture_output=True, text=True, timeout=PATIENCE
    )
    return result.stdout + result.stderr

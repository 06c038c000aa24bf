"""Runs the two load generators and reads their reports."""

import csv
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Literal

from harness import components
from harness.address import Address

Protocol = Literal["grpc", "http"]


def loadgen(
    address: Address, protocol: Protocol, model: str, *flags: str, timeout: float = 200
) -> list[dict[str, Any]]:
    """The `levels` of `loadgen run`'s JSON report."""
    command: list[str | Path] = [components.binary("loadgen"), "run", *flags]
    report = _run(command, address, protocol, model, "--json", timeout)
    return list(json.loads(report)["levels"])


def perf_analyzer(
    address: Address, protocol: Protocol, model: str, *flags: str, timeout: float = 200
) -> list[dict[str, float]]:
    """The rows of perf_analyzer's CSV report."""
    report = _run([components.perf_analyzer(), *flags], address, protocol, model, "-f", timeout)
    rows = csv.DictReader(report.splitlines())
    return [{column: float(value) for column, value in row.items()} for row in rows]


def _run(
    command: list[str | Path],
    address: Address,
    protocol: Protocol,
    model: str,
    report_flag: str,
    timeout: float,
) -> str:
    target = address.grpc if protocol == "grpc" else address.http
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "-i", protocol, "-u", target, "-m", model, report_flag, "report"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout)
        # A run in which every request failed still has a report, and callers judge its counts.
        if run.returncode != 0 and "no request succeeded" not in run.stderr:
            raise RuntimeError(f"{command} exited with {run.returncode}:\n{run.stdout}{run.stderr}")
        return Path(folder, "report").read_text()

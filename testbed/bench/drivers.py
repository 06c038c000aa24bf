"""loadgen, perf_analyzer and h2load under one interface, with what each run costs them."""

import csv
import json
import re
import resource
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import encoded
from bench.run import Run
from bench.traffic import Ledger, Outcome
from harness import components
from harness.address import Address
from harness.credentials import NOBODY, Credentials
from harness.generators import Protocol
from harness.process import Process

REPORT = "report"

Command = list[str | Path]
Report = dict[str, Any]  # With loadgen's keys, as far as the program has the figures.

USAGE = """CPU time is user and system time from `getrusage`, and peak memory is the resident
    size that GNU time reports. The server's statistics must confirm every success."""


@dataclass(frozen=True)
class Work:
    """Closed loop at `concurrency`, or evenly at `rate`; for `count`, or until it is stable."""

    model: str
    protocol: Protocol
    size: int  # Bytes in the one FP32 input.
    concurrency: int | None = None
    rate: int | None = None
    count: int | None = None
    window_ms: int | None = None

    def flags(self, server: Address) -> list[str]:
        """perf_analyzer's, which loadgen takes too."""
        flags = {
            "-i": self.protocol,
            "-u": server.grpc if self.protocol == "grpc" else server.http,
            "-m": self.model,
            "--shape": f"INPUT:{self.size // 4}",
            "--concurrency-range": self.concurrency,
            "--request-rate-range": self.rate,
            "--request-count": self.count,
            "--measurement-interval": self.window_ms,
        }
        return [str(word) for pair in flags.items() if pair[1] is not None for word in pair]


@dataclass(frozen=True)
class Spent:
    """One process, from its start to its exit."""

    outcome: Outcome
    seconds: float
    cpu_seconds: float
    peak_mb: float


class Driver(ABC):
    name: str
    patience = 60  # Seconds.

    def send(self, run: Run, server: Address, work: Work, via: Address | None = None) -> Spent:
        folder = run.lab.path("generator")
        folder.mkdir()
        return self._execute(folder, self._command(folder, via or server, work), server, work.model)

    @abstractmethod
    def _command(self, folder: Path, server: Address, work: Work) -> Command: ...

    @abstractmethod
    def _report(self, process: Process) -> Report: ...

    def _execute(self, folder: Path, command: Command, server: Address, model: str) -> Spent:
        ledger = Ledger([server], model)
        # The peak that the kernel reports for a child of this process includes this process's own.
        timed: Command = [_program("time"), "--format=%M", "--output=peak", *command]
        began, cpu_before = time.monotonic(), _children_cpu_seconds()
        with Process(folder, timed) as process:
            if code := process.wait(self.patience):
                raise RuntimeError(
                    f"{command} exited with {code}:\n{process.output()}{process.log()}"
                )
        seconds, cpu = time.monotonic() - began, _children_cpu_seconds() - cpu_before
        peak_mb = int((folder / "peak").read_text()) * 1024 / 1e6
        return Spent(ledger.confirm(self._report(process)), seconds, cpu, peak_mb)


class Loadgen(Driver):
    name = "loadgen"
    patience = 1800  # Enough for ten million requests on a small, busy machine.

    def play(self, run: Run, server: Address, model: str, scenario: str, *flags: str) -> Spent:
        folder = run.lab.path("generator")
        folder.mkdir()
        (folder / "scenario.toml").write_text(scenario)
        return self._execute(folder, self._run(["--scenario=scenario.toml", *flags]), server, model)

    def _command(self, folder: Path, server: Address, work: Work) -> Command:
        return self._run(work.flags(server))

    def _run(self, flags: Sequence[str]) -> Command:
        return [components.binary("loadgen"), "run", *flags, "--json", REPORT]

    def _report(self, process: Process) -> Report:
        (level,) = json.loads((process.folder / REPORT).read_text())["levels"]
        return dict(level)


class PerfAnalyzer(Driver):
    RETRIES = 5

    def __init__(self, *flags: str) -> None:
        self.name, self._flags = " ".join(["perf_analyzer", *flags]), flags

    def send(self, run: Run, server: Address, work: Work, via: Address | None = None) -> Spent:
        """With `--async` and a count, it often never ends."""
        # What the caller does to the server during a run at a rate would not happen again.
        for _ in range(0 if work.rate else self.RETRIES):
            try:
                return super().send(run, server, work, via)
            except subprocess.TimeoutExpired:
                run.note(
                    f"A run of {self.name} did not end in {self.patience} s, and was repeated."
                )
        return super().send(run, server, work, via)

    def _command(self, folder: Path, server: Address, work: Work) -> Command:
        return [components.perf_analyzer(), *work.flags(server), *self._flags, "-f", REPORT]

    def _report(self, process: Process) -> Report:
        (row,) = csv.DictReader((process.folder / REPORT).read_text().splitlines())
        return {
            "requests": int(_find(r"Request count: (\d+)", process.output())),
            "errors": {},  # It stops at the first.
            "requests_per_second": float(row["Inferences/Second"]),
            "latency_ms": {p: float(row[f"{p} latency"]) / 1000 for p in ("p50", "p90", "p99")},
        }


class H2load(Driver):
    """Replays one body from a file in a closed loop, for a `count` or else for one window."""

    name = "h2load"

    def __init__(self, caller: Credentials = NOBODY, deflate: bool = False) -> None:
        self._caller, self._deflate = caller, deflate

    def _command(self, folder: Path, server: Address, work: Work) -> Command:
        request = encoded.request(work.model, work.protocol, work.size, self._deflate)
        (folder / "body").write_bytes(request.body)
        headers = {**request.headers, **self._caller.headers}
        flags = [f"--header={name}: {value}" for name, value in headers.items()]
        flags.append(f"--requests={work.count}" if work.count else f"--duration={work.window_ms}ms")
        if work.protocol == "grpc":
            flags.append(f"--max-concurrent-streams={work.concurrency}")
        else:
            flags += ["--h1", f"--clients={work.concurrency}"]
        url = f"http://{getattr(server, work.protocol)}{request.path}"
        return [_program("h2load"), "--data=body", *flags, url]

    def _report(self, process: Process) -> Report:
        output = process.output()
        return {
            "requests": int(_find(r"(\d+) succeeded", output)),
            "errors": {"failed": int(_find(r"(\d+) failed", output))},
            "requests_per_second": float(_find(r"([\d.]+) req/s", output)),
        }


LOADGEN, H2LOAD = Loadgen(), H2load()
PERF_ANALYZER, PERF_ANALYZER_ASYNC = PerfAnalyzer(), PerfAnalyzer("--async")


def named(*drivers: Driver) -> dict[str, Driver]:
    return {driver.name: driver for driver in drivers}


def peer_versions() -> dict[str, str]:
    # The wheel's perf_analyzer calls itself 0.0.0.
    pinned = (components.ROOT / "testbed/requirements-perf-analyzer.txt").read_text()
    banner = subprocess.check_output([_program("h2load"), "--version"], text=True)
    return {"perf_analyzer": _find(r"==(\S+)", pinned), "h2load": _find(r"/(\S+)", banner)}


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise components.MissingComponentError(f"this benchmark needs `{name}` on PATH")
    return path


def _children_cpu_seconds() -> float:
    """Of those that have ended, and so not of the servers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _find(pattern: str, text: str) -> str:
    if (match := re.search(pattern, text)) is None:
        raise RuntimeError(f"nothing matches {pattern} in:\n{text}")
    return match[1]

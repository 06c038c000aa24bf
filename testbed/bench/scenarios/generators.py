"""loadgen beside perf_analyzer and h2load: its figures, and what it costs."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bench import drivers
from bench.drivers import H2LOAD, LOADGEN, PERF_ANALYZER, PERF_ANALYZER_ASYNC, Work
from bench.result import NO_FAILURES, Figure, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Ledger
from harness import models
from harness.generators import Protocol
from harness.triton import Triton
from harness.waiting import wait_until

PROTOCOLS: tuple[Protocol, ...] = ("grpc", "http")
SLOW, INSTANT, BATCH_MS = "sleeper", "echo", 5
SMALL, LARGE, IN_FLIGHT = 1_000, 3_000_000, 16
COUNTS = {SMALL: 10_000, LARGE: 400}
RATE, RUN_SECONDS, FROZEN_SECONDS = 200, 6, 2
TOLERANCE = 5  # Percent.

# Both of its modes, so that it is judged at its best.
ANALYZERS = (PERF_ANALYZER, PERF_ANALYZER_ASYNC)


def agreement(run: Run, server: Triton, case: str, work: Work) -> None:
    result, work = run.result, replace(work, window_ms=round(window_seconds(run) * 1000))
    for _, name, driver in run.rounds(drivers.named(LOADGEN, PERF_ANALYZER)):
        outcome = driver.send(run, server.address, work).outcome
        rate = outcome.report["requests_per_second"]
        run.record(case, name, outcome, rate=rate, p50=outcome.latency_ms("p50"))
    for column in ("rate", "p50"):
        ours, theirs = (result.values(case, each.name, column) for each in (LOADGEN, PERF_ANALYZER))
        off = [100 * abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
        target = Target("at most", TOLERANCE) if work.model == SLOW else None
        name = f"{result.columns[column]}: % off {PERF_ANALYZER.name}"
        result.figures.append(Figure(case, name, off, target))


def window_seconds(run: Run) -> float:
    return run.seconds(2.1) / 3


def cost(run: Run, server: Triton, case: str, work: Work) -> None:
    result, (few, many) = run.result, counts(run, work.size)
    for _, name, driver in run.rounds(drivers.named(LOADGEN, *ANALYZERS, H2LOAD)):
        short, long = (
            driver.send(run, server.address, replace(work, count=n)) for n in (few, many)
        )
        requests = long.outcome.served - short.outcome.served
        cpu_us = 1e6 * (long.cpu_seconds - short.cpu_seconds) / requests
        gross_us = 1e6 * long.cpu_seconds / long.outcome.served
        values = dict(cpu_us=cpu_us, gross_us=gross_us, peak=long.peak_mb)
        run.record(case, name, short.outcome, long.outcome, **values)
    target = Target("at most", 1 / 3 if work.size == SMALL else 1 / 5)
    for analyzer in ANALYZERS:
        result.compare(case, "cpu_us", LOADGEN.name, analyzer.name, target)
    result.compare(case, "cpu_us", LOADGEN.name, H2LOAD.name)
    if work.size == LARGE:
        result.check(case, "peak", LOADGEN.name, Target("at most", 150, every_repeat=True))


def counts(run: Run, size: int) -> tuple[int, int]:
    many = COUNTS[size] // (5 if run.quick else 1)
    return max(IN_FLIGHT, many // 10), many


def freeze(run: Run, server: Triton, case: str, work: Work) -> None:
    def stop_midway(ledger: Ledger) -> float:
        wait_until(ledger.served, "the first reply")
        time.sleep((RUN_SECONDS - FROZEN_SECONDS) / 2)
        server.signal(signal.SIGSTOP)
        stopped = time.monotonic()
        time.sleep(FROZEN_SECONDS)
        server.signal(signal.SIGCONT)
        return time.monotonic() - stopped

    off = []
    for _, name, driver in run.rounds(drivers.named(LOADGEN, *ANALYZERS)):
        frozen = run.lab.background(stop_midway, Ledger([server.address], work.model))
        outcome = driver.send(run, server.address, work).outcome
        p90, due = outcome.latency_ms("p90"), 1000 * (frozen.result() - RUN_SECONDS / 10)
        run.record(case, name, outcome, p50=outcome.latency_ms("p50"), p90=p90)
        if driver is LOADGEN:
            off.append(100 * abs(p90 / due - 1))
    name = f"p90 of {LOADGEN.name}: % off the expected"
    run.result.figures.append(Figure(case, name, off, Target("at most", TOLERANCE)))


CASES: dict[str, Callable[[Run, Triton, str], None]] = {
    **{
        f"agree-{protocol}-{level}": partial(agreement, work=Work(SLOW, protocol, SMALL, level))
        for protocol in PROTOCOLS
        for level in (1, 4, 16)
    },
    "agree-instant": partial(agreement, work=Work(INSTANT, "grpc", SMALL, 1)),
    **{
        f"cpu-{protocol}-{label}": partial(cost, work=Work(INSTANT, protocol, size, IN_FLIGHT))
        for protocol in PROTOCOLS
        for label, size in (("1kB", SMALL), ("3MB", LARGE))
    },
    "freeze": partial(
        freeze, work=Work(INSTANT, "grpc", SMALL, rate=RATE, count=RATE * RUN_SECONDS)
    ),
}
PLOTS = [
    Plot("Do the generators measure the same throughput?", "rate"),
    Plot("What does a request cost the generator?", "cpu_us"),
    Plot("How much memory does it take?", "peak"),
    Plot("Does it notice a server that freezes?", "p90"),
]


def measure(run: Run) -> None:
    result = run.result
    small, large = ("{:,} and {:,}".format(*counts(run, size)) for size in (SMALL, LARGE))
    result.method = f"""
        Each generator calls one server directly, and they alternate, {run.repeats} times. loadgen
        and perf_analyzer get the same flags, and keep their defaults otherwise. {drivers.USAGE}

        `agree`: a closed loop of 1 kB requests at the concurrency in the case's name, until three
        windows of {window_seconds(run):g} s agree. A batch of any size takes {BATCH_MS} ms. In
        `agree-instant`, with one gRPC request in flight, it takes none. That case has no target,
        since much of its latency is the generator's own.

        `cpu`: {IN_FLIGHT} requests are in flight to the instant model. Each generator runs twice,
        for {small} requests at 1 kB, or {large} at 3 MB. The difference in CPU time is divided by
        the difference in the server's count, which leaves start-up out. "Gross" and the peak are
        the longer run's. h2load replays one body from a file, and decodes no reply.

        `freeze`: {RATE} gRPC requests a second are due for {RUN_SECONDS} s, and the server is
        stopped with SIGSTOP for the middle {FROZEN_SECONDS} s. The slowest tenth are those due
        first in that time, so the expected p90 is {FROZEN_SECONDS - RUN_SECONDS / 10:g} s, plus
        what the server needs to catch up."""
    result.columns = {
        "rate": "Requests/s",
        "p50": "p50, ms",
        "p90": "p90, ms",
        "cpu_us": "CPU per request, µs",
        "gross_us": "Gross, µs",
        "peak": "Peak, MB",
        "failed": "Failed",
    }
    result.plots = PLOTS

    delays = {SLOW: BATCH_MS, INSTANT: 0}
    server = run.lab.triton(*(models.sleeper(n, fixed_ms=ms, width=-1) for n, ms in delays.items()))
    run.uses_triton(server, "with models that sleep and return the sum of their input")
    result.versions |= drivers.peer_versions()
    # The first batches load numpy, and grow the Python backend's shared memory.
    for model, size in ((SLOW, SMALL), (INSTANT, LARGE)):
        H2LOAD.send(run, server.address, Work(model, "grpc", size, IN_FLIGHT, count=4 * IN_FLIGHT))

    for case in run.cases:
        CASES[case](run, server, case)
        result.check(case, "failed", LOADGEN.name, NO_FAILURES)


BENCHMARK = Benchmark("generators", "loadgen beside perf_analyzer and h2load", measure, list(CASES))

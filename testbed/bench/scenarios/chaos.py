"""Checked requests while emulated servers fail at random, and what the gateway keeps of it."""

from bench import command
from bench.result import NO_FAILURES, Figure, Plot, Target
from bench.run import Benchmark, Run

BEFORE, AFTER = "at rest, before", "at rest, after"
PLOTS = [
    Plot("Did any request fail?", "failed"),
    Plot("Does the gateway give its memory back?", "resident"),
    Plot("Does it close what it opened?", "descriptors"),
]


def measure(run: Run) -> None:
    result, requests = run.result, 20_000 if run.quick else 1_000_000
    result.servers = "emulated, two with T4s and two with V100s"
    result.method = f"""
        Clients send {requests:,} requests over gRPC, streams and HTTP, and check every reply.
        Meanwhile one server after another crashes, freezes, hangs, fails, fills, drains, unloads
        or drops its connections. Each repeat has a new gateway, and a seed of its own.

        The gateway's memory and descriptors are read at rest: once after the same kind of load
        without faults, so that its buffers and pools exist, and once at the end."""
    result.columns = {
        "requests": "Requests",
        "failed": "Failed",
        "faults": "Faults",
        "resident": "Resident, MiB",
        "descriptors": "Descriptors",
    }
    result.plots = PLOTS

    growth = []
    for seed in range(1, run.repeats + 1):
        words = ("chaos", "--requests", requests, "--seed", seed)
        (line,) = command.read(run, *words, judges_itself=True)
        case, values = line.case, line.values
        counts = {key: values[key] for key in ("requests", "failed", "faults")}
        result.record(case, line.subject, values, **counts)
        for subject, when in ((BEFORE, "before"), (AFTER, "after")):
            resident, descriptors = values[f"resident_{when}_mib"], values[f"descriptors_{when}"]
            result.record(case, subject, None, resident=resident, descriptors=descriptors)
        growth.append(values["resident_after_mib"] - values["resident_before_mib"])
    result.check(case, "failed", line.subject, NO_FAILURES)
    result.compare(case, "descriptors", AFTER, BEFORE, Target("at most", 1, every_repeat=True))
    target = Target("at most", 16, every_repeat=True)
    result.figures.append(Figure(case, "Growth of resident memory, MiB", growth, target))


BENCHMARK = Benchmark("chaos", "checked requests through random faults", measure, repeats=1)

"""loadgen over millions of requests, and with thousands of jobs."""

import argparse
from concurrent.futures import wait

from bench import drivers, usage
from bench.drivers import H2LOAD, LOADGEN, PERF_ANALYZER, Work
from bench.options import positive
from bench.result import NO_FAILURES, Figure, Plot, Target
from bench.run import Benchmark, Run
from harness.emulator import Emulator

MODEL, SIZE, IN_FLIGHT = "echo", 1_000, 64
THREADS = 4
# perf_analyzer keeps every request, and would run out of memory long before loadgen's count.
PEER_COUNTS = (10_000, 30_000)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generator-scale").add_argument
    add("--requests", type=positive(int), metavar="N", help="of the long run; default: 10000000")
    add("--compute", type=positive(float), default=4, metavar="S", help="per event; default: 4")


def long_run(run: Run, server: Emulator, case: str) -> str:
    result, few = run.result, 10_000 if run.quick else 100_000
    most = max(run.options.requests or (10 if run.quick else 100) * few, 2 * few)
    for _, name, driver in run.rounds(drivers.named(LOADGEN, PERF_ANALYZER, H2LOAD)):
        first, second = (few, most) if driver is LOADGEN else PEER_COUNTS
        peaks: list[float] = []
        for count in (first, second):
            spent = driver.send(
                run, server.address, Work(MODEL, "grpc", SIZE, IN_FLIGHT, count=count)
            )
            outcome, values = spent.outcome, {"peak": spent.peak_mb}
            if peaks:
                values["growth"] = 1e6 * (spent.peak_mb - peaks[0]) / (second - first)
            if driver is LOADGEN:
                counted = sum(number for _, number in outcome.report["histogram_us"])
                values["miscounted"] = max(abs(counted - count), abs(counted - outcome.served))
            run.record(f"{count:,} {case}", name, outcome, **values)
            peaks.append(spent.peak_mb)
    result.check(f"{most:,} {case}", "growth", LOADGEN.name, Target("at most", 1))
    for count in (few, most):
        result.check(f"{count:,} {case}", "miscounted", LOADGEN.name, NO_FAILURES)
    return f"""
        `{case}`: each generator keeps {IN_FLIGHT} in flight, in two runs. loadgen sends {few:,}
        and then {most:,}. The peers send fewer, since perf_analyzer keeps every request
        in memory. Growth is the difference between the peaks over the difference between the
        counts. Memory is taken as flat under one byte a request, in which no record of each would
        fit. "Miscounted" is how far the sum of the histogram's buckets is from the number asked
        for, or from the server's count."""


def jobs(run: Run, server: Emulator, case: str) -> str:
    result, count = run.result, 500 if run.quick else 10_000
    compute, seconds = run.options.compute, run.seconds(12)
    warmup, unloaded = 1.5 * compute, count * THREADS / compute
    scenario = f"""
        url = "{server.address.grpc}"
        protocol = "grpc"
        warmup = "{round(warmup * 1000)}ms"
        duration = "{round(seconds * 1000)}ms"

        [[workload]]
        model = "{MODEL}"
        shapes = {{ INPUT = [{SIZE // 4}] }}
        jobs = {count}
        threads = {THREADS}
        compute = "{round(compute * 1000)}ms"
        client = "cmssw"
    """
    for _ in range(run.repeats):
        server.start()  # So that no earlier connection is counted.
        idle, connections = usage.descriptors(server.pid), 0
        call = run.lab.background(LOADGEN.play, run, server.address, MODEL, scenario)
        while not wait([call], timeout=1).done:
            connections = max(connections, usage.descriptors(server.pid) - idle)
        spent = call.result()
        outcome = spent.outcome
        for warning in outcome.report["warnings"]:
            run.note(f"{case}: loadgen warned: {warning['message']}")
        run.record(
            case,
            LOADGEN.name,
            outcome,
            peak=spent.peak_mb,
            connections=connections,
            events=outcome.report["events_per_second"],
            p99=outcome.latency_ms("p99"),
            cores=spent.cpu_seconds / spent.seconds,
        )
    ratios = [events / unloaded for events in result.values(case, LOADGEN.name, "events")]
    name = f"Events/s over the unloaded {unloaded:,.0f}"
    result.figures.append(Figure(case, name, ratios, Target("at least", 0.95)))
    result.check(case, "connections", LOADGEN.name, Target("at least", count, every_repeat=True))
    result.check(case, "failed", LOADGEN.name, NO_FAILURES)
    return f"""
        `{case}`: one process runs {count:,} jobs of {THREADS} threads. Each job has its own
        connection, and makes CMSSW's start-up calls. A thread computes for {compute:g} s on average
        and then sends one request. They are measured for {seconds:g} s after a warm-up of
        {warmup:g} s. The unloaded rate is what calls that took no time would give. Connections are
        counted at the server, and cores are CPU time over the life of the process. Neither peer
        has a job model."""


CASES = {"requests": long_run, "jobs": jobs}
PLOTS = [
    Plot("Does a generator's memory grow with the requests that it has sent?", "growth"),
    Plot("How much memory does loadgen take?", "peak", subjects=[LOADGEN.name]),
]


def measure(run: Run) -> None:
    result = run.result
    result.servers = "emulated, answering at once"
    result.versions |= drivers.peer_versions()
    result.columns = {
        "peak": "Peak, MB",
        "growth": "Growth, bytes a request",
        "miscounted": "Miscounted",
        "connections": "Connections",
        "events": "Events/s",
        "p99": "p99, ms",
        "cores": "Cores",
        "failed": "Failed",
    }
    result.plots = PLOTS
    server = run.lab.enter_context(Emulator(run.lab.path("emulator"), models=[MODEL]))
    methods = [CASES[case](run, server, case) for case in run.cases]
    common = f"Requests of 1 kB go over gRPC, straight to one server. {drivers.USAGE}"
    result.method = "\n\n".join([common, *methods])


BENCHMARK = Benchmark(
    "generator-scale",
    "loadgen over ten million requests, and with 10,000 jobs",
    measure,
    list(CASES),
    repeats=1,
    add_options=add_options,
)

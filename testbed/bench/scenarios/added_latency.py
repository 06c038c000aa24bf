"""The latency that a hop adds to a small request at low load."""

from dataclasses import replace

from bench import hops, traffic
from bench.hops import CALLER, DIRECT, MODEL, PEERS, RELAY
from bench.peers import Envoy
from bench.result import Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.generators import Protocol

CASES: dict[str, Protocol] = {"grpc": "grpc", "http": "http"}
RATE, SIZE = 1000, 1_000
PERCENTILES = ("p50", "p99")
PLOTS = [
    Plot("How much does a hop add to the usual request?", "added_p50"),
    Plot("And to the slowest hundredth?", "added_p99"),
]


def measure(run: Run) -> None:
    result, seconds = run.result, run.seconds(0.8)
    result.servers = "emulated, answering at once"
    result.method = f"""
        Requests of 1 kB arrive at random, {RATE:,} a second, for {seconds:g} s. They pass one hop
        to an emulator, since real Triton's own variation would hide the differences. The hops are
        warmed up and then alternate, {run.repeats} times. Each proxy has {run.options.workers}
        worker(s). {hops.SETTINGS}

        Latency runs from the actual send, so that loadgen's timer is no part of it. "Added" is a
        percentile less the same percentile of the direct connection in that repeat. The ratios are
        of whole latencies, since a difference can be near zero: at most 1 means that the gateway
        adds no more than the other."""
    result.columns = {
        **{f"added_{name}": f"Added {name}, µs" for name in PERCENTILES},
        **{name: f"{name}, µs" for name in PERCENTILES},
        "failed": "Failed",
    }
    result.plots = PLOTS

    server = hops.emulator(run).address
    for case in run.cases:
        load = Load(MODEL, shape=f"INPUT:{SIZE // 4}", protocol=CASES[case], credentials=CALLER)
        load = replace(load, rate=RATE, warmup=0.05, seconds=seconds)
        with hops.start(run, server, load.protocol) as subjects:
            for hop in subjects.values():
                traffic.send(hop.address, replace(load, seconds=0.2), [server])
            for repeat, name, hop in run.rounds(subjects):
                outcome = traffic.send(hop.address, replace(load, seed=repeat), [server])
                values = {key: 1000 * outcome.report["service_ms"][key] for key in PERCENTILES}
                hops.record(run, case, name, outcome, **values)
        for key in PERCENTILES:
            subtract_direct(run, case, key)
            for other in (*PEERS, RELAY):
                target = Target("at most", 1) if other == Envoy.name else None
                hops.compare(run, case, key, other, target)
    hops.check_failures(run)


def subtract_direct(run: Run, case: str, key: str) -> None:
    direct = run.result.values(case, DIRECT, key)
    for sample in run.result.samples:
        if direct and sample.case == case and sample.subject != DIRECT:
            sample.values[f"added_{key}"] = sample.values[key] - direct[sample.repeat]


BENCHMARK = Benchmark(
    "added-latency", "the latency that a hop adds at low load", measure, list(CASES), repeats=6
)

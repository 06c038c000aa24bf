"""What one gRPC connection carries over a long path, where HTTP/2's windows set the limit."""

from contextlib import ExitStack
from dataclasses import replace

from bench import hops, traffic
from bench.hops import CALLER, MODEL, PEERS, PROXIES, RELAY
from bench.result import Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.wan import Wan

CASES = {"one-call": 1, "16-calls": 16}
SIZE, ROUND_TRIP_MS, MBITS = 3_000_000, 50, 10_000
WARMUP = 0.4
PLOTS = [Plot(f"What does one connection carry over a {ROUND_TRIP_MS} ms path?", "mb_per_second")]


def measure(run: Run) -> None:
    result, seconds = run.result, run.seconds(1.2)
    result.servers = "emulated, answering at once"
    result.method = f"""
        One new gRPC connection keeps 1 or 16 requests of 3 MB in flight, for {seconds:g} s after a
        warm-up of {WARMUP:g} s. It crosses an emulated path with a round trip of {ROUND_TRIP_MS} ms
        and {MBITS // 1000} Gbit/s, and then one hop that stands beside the server. The hops take
        turns, {run.repeats} times. {hops.SETTINGS}

        The throughput is the bytes in flight over the mean latency, which unlike a count of so few
        replies does not move in steps. The path has no losses and no congestion window, so it shows
        the limits of HTTP/2's windows and not TCP's, and would say nothing about HTTP/1. Through
        the relay, the windows are the server's own. With 16 calls, this machine's CPU may be the
        limit."""
    result.columns = {"mb_per_second": "MB/s", "p50": "p50, ms", "failed": "Failed"}
    result.plots = PLOTS

    server = hops.emulator(run).address
    load = Load(MODEL, shape=f"INPUT:{SIZE // 4}", warmup=WARMUP, seconds=seconds)
    load = replace(load, connections=1, credentials=CALLER)
    with hops.start(run, server, "grpc", (*PROXIES, RELAY)) as subjects, ExitStack() as paths:
        far = {}
        for name, hop in subjects.items():
            path = Wan(run.lab.path("wan"), hop.address.grpc, ROUND_TRIP_MS, mbits=MBITS)
            far[name] = replace(hop.address, grpc=paths.enter_context(path).address)
        for case in run.cases:
            for _, name, address in run.rounds(far):
                outcome = traffic.send(address, load.at(CASES[case]), [server])
                rate = CASES[case] * SIZE / 1e3 / outcome.latency_ms("mean")
                p50 = outcome.latency_ms("p50")
                hops.record(run, case, name, outcome, mb_per_second=rate, p50=p50)
            hops.compare(run, case, "mb_per_second", RELAY, Target("at least", 0.9))
            for peer in PEERS:
                hops.compare(run, case, "mb_per_second", peer)
    hops.check_failures(run)


BENCHMARK = Benchmark("far-client", "one connection over a long path", measure, list(CASES))

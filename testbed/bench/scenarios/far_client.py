"""What one gRPC connection carries over a long path, where HTTP/2's windows set the limit."""

from dataclasses import replace

from bench import hops, traffic
from bench.hops import CALLER, MODEL, PEERS, PROXIES, RELAY
from bench.result import Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.wan import Wan

# Requests in flight, and the path's Mbit/s.
CASES = {"one-call": (1, 10_000), "16-calls": (16, 10_000), "full-path": (16, 2_000)}
SIZE, ROUND_TRIP_MS = 3_000_000, 50
WARMUP = 0.4
PLOTS = [Plot(f"What does one connection carry over a {ROUND_TRIP_MS} ms path?", "mb_per_second")]


def measure(run: Run) -> None:
    result, seconds = run.result, run.seconds(1.2)
    result.servers = "emulated, answering at once"
    result.method = f"""
        One new gRPC connection keeps 1 or 16 requests of 3 MB in flight, for {seconds:g} s after a
        warm-up of {WARMUP:g} s. It crosses an emulated path with a round trip of
        {ROUND_TRIP_MS} ms, and then one hop that stands beside the server. The hops alternate,
        {run.repeats} times. {hops.SETTINGS}

        In `full-path`, 16 requests are more than the path's {CASES["full-path"][1]:,} Mbit/s can
        carry. The other cases have {CASES["one-call"][1]:,} Mbit/s, so each request's own time sets
        the rate. There the gateway loses the time in which it sends on a body that it has read.

        The throughput is the bytes in flight over the mean latency, which unlike a count of so few
        replies does not move in steps. The path has no losses and no congestion window, so it shows
        the limits of HTTP/2's windows and not TCP's, and would say nothing about HTTP/1. Through
        the relay, the windows are the server's own. In `16-calls`, this machine's CPU may be the
        limit."""
    result.columns = {"mb_per_second": "MB/s", "p50": "p50, ms", "failed": "Failed"}
    result.plots = PLOTS

    server = hops.emulator(run).address
    load = Load(MODEL, shape=f"INPUT:{SIZE // 4}", warmup=WARMUP, seconds=seconds)
    load = replace(load, connections=1, credentials=CALLER)
    with hops.start(run, server, "grpc", (*PROXIES, RELAY)) as subjects:
        for case in run.cases:
            calls, mbits = CASES[case]
            for _, name, hop in run.rounds(subjects):
                with Wan(run.lab.path("wan"), hop.address.grpc, ROUND_TRIP_MS, mbits=mbits) as path:
                    far = replace(hop.address, grpc=path.address)
                    outcome = traffic.send(far, load.at(calls), [server])
                rate = calls * SIZE / 1e3 / outcome.latency_ms("mean")
                p50 = outcome.latency_ms("p50")
                hops.record(run, case, name, outcome, mb_per_second=rate, p50=p50)
            hops.compare(run, case, "mb_per_second", RELAY, Target("at least", 0.9))
            for peer in PEERS:
                hops.compare(run, case, "mb_per_second", peer)
    hops.check_failures(run)


BENCHMARK = Benchmark("far-client", "one connection over a long path", measure, list(CASES))

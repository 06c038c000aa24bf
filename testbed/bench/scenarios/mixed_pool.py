"""Tail latency on servers of unequal speed."""

import argparse
import sys
from dataclasses import replace

from bench import options, traffic
from bench.peers import Envoy, HAProxy, Nginx, Tuning
from bench.pool import MIXED_ROWS, MIXED_SPEEDS, Pool, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load

CASE = "mixed"
ENVOY, TUNED = "Envoy least-request", "HAProxy hand-tuned"
TARGETS = {ENVOY: Target("at most", 0.5), TUNED: Target("at most", 0.9)}
PLOTS = [
    Plot("How long do the slowest requests take on unequal servers?", "p99"),
    Plot("And the usual request?", "p50"),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mixed-pool").add_argument
    add("--speeds", type=options.speeds, default=MIXED_SPEEDS, help="default: 1,2,4")
    add("--rows", type=options.rows, default=MIXED_ROWS, help=f"default: {MIXED_ROWS}")
    add("--rate", type=options.positive(int), default=154, help="a second; default: 154")


def candidates(speeds: tuple[float, ...]) -> list[Tuning]:
    def limits(scale: float) -> tuple[int, ...]:
        return tuple(max(1, int(scale * speed / min(speeds))) for speed in speeds)

    by_load = [Tuning(speeds, limits(scale)) for scale in (1, 0.5, 1.5, 2)]
    return list(dict.fromkeys([*by_load, Tuning(speeds, limits(1), balance="first")]))


def tune_haproxy(run: Run, pool: Pool, load: Load) -> Tuning:
    p99 = {}
    for tuning in candidates(pool.speeds)[: 1 if run.quick else None]:
        with HAProxy(run.lab.path("peer"), pool.addresses, tuning=tuning) as peer:
            p99[tuning] = traffic.send(peer.address, load, pool.addresses).latency_ms("p99")
        print(f"  tuning HAProxy, {tuning}: p99 {p99[tuning]:.0f}", file=sys.stderr)
    best = min(p99, key=p99.__getitem__)
    tried = "; ".join(f"{tuning}: {value:.0f} ms" for tuning, value in p99.items())
    run.note(f"{TUNED} has weights by speed and {best}, the best p99 of those tried ({tried}).")
    return best


def start_peers(run: Run, pool: Pool, tuning: Tuning) -> dict[str, Proxy]:
    path, backends = run.lab.path, pool.addresses
    peers: dict[str, Proxy] = {}
    if run.has_envoy():
        peers[ENVOY] = run.peer(Envoy(path("peer"), backends, full_scan=False))
        peers["Envoy full scan"] = run.peer(Envoy(path("peer"), backends))
        run.note(f"{ENVOY} compares two random servers, its default. Full scan compares them all.")
    peers["nginx least_conn"] = run.peer(Nginx(path("peer"), backends))
    peers["HAProxy leastconn"] = run.peer(HAProxy(path("peer"), backends))
    peers[TUNED] = run.peer(HAProxy(path("peer"), backends, tuning=tuning))
    return peers


def measure(run: Run) -> None:
    result, rate, rows = run.result, run.options.rate, run.options.rows
    pool = mixed_pool(run, run.options.speeds)
    count = max(1, round(rate * run.seconds(4.5)))
    result.method = f"""
        {describe_mixed(pool)} Each run is {count} Poisson arrivals at {rate} a second, each of
        {rows.replace(":", " to ")} rows, over gRPC. The proxies take turns, {run.repeats} times,
        and within a repeat all get the same arrivals from the same seed.

        Tidegate is given only the addresses, and one second of traffic before the first run. The
        peers' settings are in testbed/bench/templates."""
    latencies = ("p50", "p90", "p99", "max")
    result.columns = {**{name: f"{name}, ms" for name in latencies}, "failed": "Failed"}
    result.plots = PLOTS

    load = Load("sleeper", rows, rate=rate, count=count)
    gateway = run.lab.front(*pool.servers)
    traffic.send(gateway.address, replace(load, count=rate, seed=1000), pool.addresses)
    peers = start_peers(run, pool, tune_haproxy(run, pool, load))
    for peer in peers.values():
        # Opens its connections to the servers.
        traffic.send(peer.address, Load("sleeper", concurrency=16, count=32), pool.addresses)

    for repeat, name, proxy in run.rounds({GATEWAY: gateway, **peers}):
        outcome = traffic.send(proxy.address, replace(load, seed=1 + repeat), pool.addresses)
        run.record(CASE, name, outcome, **{key: outcome.latency_ms(key) for key in latencies})
    for name in peers:
        result.compare(CASE, "p99", GATEWAY, name, TARGETS.get(name))
    result.check(CASE, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark(
    "mixed-pool", "tail latency on servers of unequal speed", measure, add_options=add_options
)

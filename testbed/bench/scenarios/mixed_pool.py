"""Tail latency on pools as sites set them up."""

import argparse
import sys
from dataclasses import dataclass

from bench import traffic, workloads
from bench.layouts import SITES
from bench.peers import Envoy, HAProxy, Nginx, Tuning
from bench.pool import MIXED_ROWS, Pool, busy_percent, confirm
from bench.result import GATEWAY, Plot, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load, Outcome
from harness.address import Address

ENVOY, TUNED = "Envoy least-request", "HAProxy hand-tuned"
MEAN_ROWS = 16
SECONDS, LEARNING = 5, 2
LATENCIES = ("p50", "p90", "p99", "max")
PLOTS = [
    Plot("How long do the slowest requests take?", "p99"),
    Plot("And the usual request?", "p50"),
]

Limits = tuple[int, ...]  # HAProxy's `maxconn` for each server.


@dataclass(frozen=True)
class Case:
    load: float
    # The tunings to try, with `balance leastconn` and with `balance first`.
    leastconn: tuple[Limits, ...]
    first: tuple[Limits, ...] = ()
    of_envoy: Target | None = None


CASES = {
    "unequal-servers": Case(
        0.7, ((1, 2, 4), (1, 1, 2), (1, 3, 6), (2, 4, 8)), ((1, 2, 4),), Target("at most", 0.5)
    ),
    "equal-servers": Case(0.8, ((2, 2, 2), (1, 1, 1), (3, 3, 3), (6, 6, 6))),
    "four-gpus": Case(0.7, ((4, 5, 5), (4, 4, 4), (4, 8, 8), (2, 5, 5)), ((4, 4, 4),)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mixed-pool and saturation").add_argument
    add("--all-peers", action="store_true", help="also the peers that no target rests on")


class Trial:
    """One pool and its arrivals."""

    def __init__(self, run: Run, name: str) -> None:
        self._run, layout = run, SITES[name]
        self.pool = layout.start(run)
        for model in layout.names:
            self.pool.warm_up(model)
        self._rates = layout.rates(CASES[name].load, MEAN_ROWS)
        rates = ", ".join(f"{rate:.0f} for `{model}`" for model, rate in self._rates.items())
        run.note(f"{name}: {layout}. A load of {CASES[name].load:.0%} is, each second, {rates}.")

    def connect(self, peer: Address) -> None:
        """Lets it open its connections to the servers."""
        load = Load(next(iter(self._rates)), concurrency=16, count=32)
        traffic.send(peer, load, self.pool.addresses)

    def send(self, target: Address, seconds: float, seed: int) -> tuple[Outcome, float]:
        """The outcome, and how busy the GPUs were, in percent."""
        mix = [
            {"model": model, "batch": MIXED_ROWS, "rate": rate, "distribution": "poisson"}
            for model, rate in self._rates.items()
        ]
        self.pool.take_batches()
        report = workloads.generate(self._run, target, mix, seconds, seed)
        batches = [batch for server in self.pool.take_batches() for batch in server]
        outcome = confirm(report, batches)
        start = min(batch["start"] for batch in batches)
        return outcome, busy_percent(batches, self.pool.gpus, start, start + seconds)


def tune_haproxy(run: Run, name: str, trial: Trial) -> Tuning:
    case, pool = CASES[name], trial.pool
    candidates = [
        *(Tuning(pool.speeds, limits) for limits in case.leastconn),
        *(Tuning(pool.speeds, limits, balance="first") for limits in case.first),
    ]
    p99 = {}
    for tuning in candidates[: 1 if run.quick else None]:
        with HAProxy(run.lab.path("peer"), pool.addresses, tuning=tuning) as peer:
            trial.connect(peer.address)
            outcome, _ = trial.send(peer.address, run.seconds(SECONDS), seed=1)
        p99[tuning] = outcome.latency_ms("p99")
        print(f"  tuning HAProxy, {tuning}: p99 {p99[tuning]:.0f}", file=sys.stderr)
    best = min(p99, key=p99.__getitem__)
    tried = "; ".join(f"{tuning}: {value:.0f} ms" for tuning, value in p99.items())
    run.note(f"{name}: {TUNED} has {best}, the best p99 of those tried ({tried}).")
    return best


def start_peers(run: Run, pool: Pool, tuning: Tuning) -> dict[str, Proxy]:
    path, backends = run.lab.path, pool.addresses
    peers: dict[str, Proxy] = {TUNED: run.peer(HAProxy(path("peer"), backends, tuning=tuning))}
    if run.has_envoy():
        peers[ENVOY] = run.peer(Envoy(path("peer"), backends, full_scan=False))
    if run.options.all_peers:
        if run.has_envoy():
            peers["Envoy full scan"] = run.peer(Envoy(path("peer"), backends))
        peers["nginx least_conn"] = run.peer(Nginx(path("peer"), backends))
        peers["HAProxy leastconn"] = run.peer(HAProxy(path("peer"), backends))
    return peers


def measure_case(run: Run, name: str) -> None:
    trial = Trial(run, name)
    peers = start_peers(run, trial.pool, tune_haproxy(run, name, trial))
    for peer in peers.values():
        trial.connect(peer.address)
    gateway = run.lab.gateway(trial.pool.config())
    trial.send(gateway.address, min(LEARNING, run.seconds(SECONDS)), seed=1000)

    proxies = {GATEWAY: gateway, **peers}
    for repeat, subject, proxy in run.rounds(proxies):
        outcome, busy = trial.send(proxy.address, run.seconds(SECONDS), seed=1 + repeat)
        latencies = {key: outcome.latency_ms(key) for key in LATENCIES}
        run.record(name, subject, outcome, **latencies, busy=busy)
    targets = {TUNED: Target("at most", 1.1), ENVOY: CASES[name].of_envoy}
    for subject in peers:
        run.result.compare(name, "p99", GATEWAY, subject, targets.get(subject))
    # A peer's failures would spoil the comparison too, since they have no latency.
    run.result.check_failures(name, [name], list(proxies))

    for process in (*proxies.values(), trial.pool):
        process.kill()


def measure(run: Run) -> None:
    result = run.result
    result.method = f"""
        Three pools, listed below the tables. A batch holds its GPU's lock while it sleeps. Each run
        is {run.seconds(SECONDS):g} s of Poisson arrivals over gRPC, of 1 to 31 rows. The load is
        the part of the GPUs' time that they would take unbatched, and each model has as much of
        it. Latencies are over the requests of all models. The proxies alternate, {run.repeats}
        times, and within a repeat all get the same arrivals from the same seed.

        Tidegate is given only the addresses, a server's `gpus` if it has several, and {LEARNING} s
        of traffic before the first run. {TUNED} has weights by speed, and the limits that did best
        on the first repeat's arrivals. {ENVOY} compares two random servers, as it does in
        SuperSONIC. The peers' other settings are in testbed/bench/templates."""
    result.columns = {name: f"{name}, ms" for name in LATENCIES}
    result.columns |= {"busy": "GPUs busy, %", "failed": "Failed"}
    result.plots = PLOTS
    for name in run.cases:
        measure_case(run, name)


BENCHMARK = Benchmark(
    "mixed-pool", "tail latency on realistic pools", measure, list(CASES), add_options=add_options
)

"""What clients at three distances get from a T4 pool and a V100 pool."""

import statistics
from dataclasses import dataclass, replace

from bench import emulated
from bench.result import Plot
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.address import Address
from harness.emulator import Emulator
from harness.gateway import ANY_PORTS
from harness.wan import Wan

POOLS, GPUS = ("T4", "V100"), 4
# What is used to this part of its capacity, in percent, is taken to be the limit.
FULL = 85
ALONE_REQUESTS = 5
# A new connection's first large requests take an extra round trip.
WARMUP = 0.25
# Over a slow path, a run is stretched until all in flight have been replaced this many times.
SECONDS, LEAST_ROUNDS = 1.5, 5


@dataclass(frozen=True)
class Site:
    round_trip_ms: int
    jitter_ms: int
    mbits: int


@dataclass(frozen=True)
class Work:
    model: str
    rows: int
    in_flight: int  # Enough to fill the longest path and the GPUs.

    def load(self, seconds: float, rows_per_second: float) -> Load:
        one_round = self.in_flight * self.rows / rows_per_second
        seconds = max(seconds, LEAST_ROUNDS * one_round)
        load = Load(self.model, str(self.rows), warmup=WARMUP + one_round, seconds=seconds)
        return load.at(self.in_flight)


SITES = {
    "cloud": Site(0, 0, 10_000),
    "laboratory": Site(12, 1, 2000),
    "university": Site(34, 4, 400),
}
CASES = {
    "ParticleNet": Work(emulated.PARTICLENET, rows=16, in_flight=128),
    "ProtoDUNE": Work("cnn_emtrkmichel_1", rows=256, in_flight=12),
}
PLOTS = [
    Plot("What throughput does each site get?", "rows"),
    Plot("How long does one request take?", "alone"),
    Plot("Where is the network the limit?", "path"),
    Plot("Where are the GPUs the limit?", "pool"),
]


def measure_pool(run: Run, case: str, work: Work, server: Emulator, endpoint: Address) -> None:
    gpu = emulated.profile(server, work.model)
    row_mbits, peak = 8e-6 * gpu.row_bytes, GPUS * gpu.peak_rows_per_second()
    alone = Load(work.model, str(work.rows), concurrency=1, warmup=WARMUP, count=ALONE_REQUESTS)
    # Otherwise the first site would pay for the gateway's learning of the pool's speed.
    emulated.send(endpoint, work.load(WARMUP, peak), server)
    for _, name, site in run.rounds(SITES):
        many = work.load(run.seconds(SECONDS), min(peak, site.mbits / row_mbits))
        path = site.round_trip_ms, site.jitter_ms, site.mbits
        with Wan(run.lab.path("wan"), endpoint.grpc, *path) as wan:
            target = replace(endpoint, grpc=wan.address)
            idle, loaded = (emulated.send(target, each, server) for each in (alone, many))
        rows, mbits = loaded.report["items_per_second"], 8 * loaded.report["sent_mb_per_second"]
        run.record(
            case,
            name,
            idle,
            loaded,
            rows=rows,
            mbits=mbits,
            path=100 * mbits / site.mbits,
            pool=100 * rows / peak,
            alone=idle.latency_ms("p50"),
            p50=loaded.latency_ms("p50"),
            p99=loaded.latency_ms("p99"),
        )
    run.note(
        f"{case}: the pool needs {peak * row_mbits:,.0f} Mbit/s to be full, so any path with less "
        f"is the limit. Measured, the limit is {', '.join(limit(run, case, n) for n in SITES)}."
    )
    run.result.check_failures(case, [case], list(SITES))


def limit(run: Run, case: str, site: str) -> str:
    path, pool = (statistics.median(run.result.values(case, site, key)) for key in ("path", "pool"))
    if max(path, pool) < FULL:
        return f"neither path nor GPUs for the {site}"
    return f"{'the network' if path > pool else 'the GPUs'} for the {site}"


def measure(run: Run) -> None:
    result, models = run.result, [CASES[name].model for name in run.cases]
    servers = {pool: emulated.start(run, pool, models, GPUS) for pool in POOLS}
    gateway = run.lab.gateway(
        {
            "pools": {pool: {"backends": [servers[pool].address.grpc]} for pool in POOLS},
            "endpoints": {pool: {**ANY_PORTS, "pools": [pool]} for pool in POOLS},
        }
    )
    paths = "; ".join(
        f"the {name} {site.round_trip_ms} ms away at {site.mbits:,} Mbit/s"
        for name, site in SITES.items()
    )
    requests = "; ".join(
        f"for {name}, {work.in_flight} of {work.rows} rows "
        f"({work.rows * emulated.profile(servers[POOLS[0]], work.model).row_bytes / 1e3:,.0f} kB)"
        for name, work in CASES.items()
        if name in run.cases
    )
    result.servers = "emulated, as are the network paths"
    result.method = f"""
        One gateway has a pool of {GPUS} T4s and a pool of {GPUS} V100s, each with its own endpoint.
        {emulated.PROFILES} Sites reach the gateway by `testbed wan`: {paths}. These paths are
        assumed. They have a little jitter, but no loss and no congestion window, so a real path
        gives less.

        One site calls one pool at a time, over one gRPC connection, {run.repeats} times. It first
        sends {ALONE_REQUESTS} requests one by one. It then keeps several in flight ({requests}),
        for at least {run.seconds(SECONDS):g} s and {LEAST_ROUNDS} rounds. Both follow a warm-up.
        Replies come in bursts, so a rate may be several percent off either way.

        The path or the pool, whichever is fuller, is called the limit if it is used to {FULL}%.
        Where neither is, look to the machine that runs the client, the path, the gateway and
        the servers."""
    result.columns = {
        "rows": "Rows/s",
        "mbits": "Mbit/s",
        "path": "Of the path, %",
        "pool": "Of the pool's peak, %",
        "alone": "p50 alone, ms",
        "p50": "p50 loaded, ms",
        "p99": "p99 loaded, ms",
        "failed": "Failed",
    }
    result.plots = PLOTS

    for name in run.cases:
        for pool, server in servers.items():
            measure_pool(run, f"{name} on {pool}s", CASES[name], server, gateway.endpoints[pool])


BENCHMARK = Benchmark("sites", "three sites' throughput and latency", measure, list(CASES), 2)

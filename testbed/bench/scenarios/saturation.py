"""Throughput under a deep backlog, against what the servers give on their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bench.layouts import SITES, Layout
from bench.pool import DIRECT, MIXED_ROWS, Pool
from bench.recipes import STEP_COSTS, Recipe, ensemble, sleeper
from bench.relay import Relay
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load

SPEEDS = (1.0, 2.0)
WARMUP = 0.6
LEARNING = 2.0


@dataclass(frozen=True)
class Case:
    """Batch times are those of the slower server, and long enough that CPU is not the limit."""

    description: str
    recipe: Recipe
    rows: int | str
    levels: Sequence[int]  # The concurrencies to try on each server, for each model.
    targets: Sequence[str] = ("sleeper",)
    costs: Mapping[str, float] = field(default_factory=dict)
    round_trip_ms: float = 0
    speeds: Sequence[float] = SPEEDS
    gpus: int = 1  # Of each server.
    least: float = 0.97  # Of what the servers do alone.


def site(layout: Layout, levels: Sequence[int]) -> Case:
    return Case(
        f"requests of 1 to 31 rows for {layout}",
        layout.recipe,
        MIXED_ROWS,
        levels,
        layout.names,
        layout.costs,
        speeds=layout.speeds,
        gpus=layout.gpus,
        least=0.95,
    )


CASES = {
    "large-batches": Case(
        "one-row requests; a batch of up to 64 takes 160 + 0.5 * rows ms",
        sleeper(fixed_ms=160, row_ms=0.5),
        rows=1,
        levels=(64, 128, 192),
    ),
    "batching-delay": Case(
        "2-row requests; a batch of up to 32 waits up to 50 ms to fill, and takes 40 + 0.5 * rows",
        sleeper(fixed_ms=40, row_ms=0.5, max_batch_size=32, queue_delay_us=50_000),
        rows=2,
        levels=(16, 32, 64),
    ),
    "instances": Case(
        "4-row requests; three instances, whose batches of up to 32 take 60 + rows ms",
        sleeper(fixed_ms=60, row_ms=1, max_batch_size=32, instances=3),
        rows=4,
        levels=(32, 48, 80),
    ),
    "ensemble": Case(
        "4-row requests for an ensemble of two steps that alternate on one device; a batch of up "
        "to 32 takes 12 + 0.5 * rows ms in the first and twice that in the second",
        ensemble,
        rows=4,
        levels=(16, 32, 64),
        targets=("chain",),
        costs=STEP_COSTS,
    ),
    "far-server": Case(
        "4-row requests; a batch of up to 32 takes 16 + 0.5 * rows ms; a relay adds 50 ms to each "
        "gRPC round trip to the faster server",
        sleeper(fixed_ms=16, row_ms=0.5, max_batch_size=32),
        rows=4,
        levels=(32, 56, 96),
        round_trip_ms=50,
    ),
    # Four requests fill a batch, so this is four batches for each model on each GPU.
    **{name: site(each, [16 * each.gpus]) for name, each in SITES.items()},
}
PLOTS = [Plot("Does a proxy get all that the servers can give?", "rows")]


def measure_case(run: Run, name: str, case: Case, seconds: float) -> None:
    lab = run.lab
    pool = Pool(run, case.speeds, case.recipe, case.costs, case.gpus)
    for model in case.targets:
        pool.warm_up(model)
    if case.round_trip_ms:
        relay = Relay(lab.path("relay"), pool.addresses[-1], case.round_trip_ms)
        pool.routes[-1] = lab.enter_context(relay).address

    loads = [Load(model, str(case.rows), warmup=WARMUP, seconds=seconds) for model in case.targets]
    sweep = [replace(load, warmup=0.4, seconds=min(seconds, 1)) for load in loads]
    levels = [case.levels[len(case.levels) // 2]] if run.quick else case.levels
    best = pool.best_concurrencies(sweep, levels)
    # Half as much again as the sweep's deepest level, so that there is always a backlog to place.
    in_flight = len(case.speeds) * max(case.levels) * 3 // 2
    backlog = [load.at(in_flight) for load in loads]
    run.note(
        f"{name}: {case.description}. The servers alone did best with "
        f"{', '.join(map(str, best))} in flight, and the proxies get {in_flight}, per model."
    )

    gateway = lab.gateway(pool.config())
    peers = [run.reference_peer(pool.routes)] if run.options.all_peers else []
    if not run.quick:
        learning = [replace(load, warmup=0, seconds=LEARNING) for load in backlog]
        pool.through(gateway.address, learning)

    subjects: dict[str, Proxy | None] = {GATEWAY: gateway, DIRECT: None}
    subjects |= {peer.name: peer for peer in peers}
    for _, subject, proxy in run.rounds(subjects):
        done = pool.through(proxy.address, backlog) if proxy else pool.alone(loads, best)
        run.record(name, subject, *done.outcomes, rows=done.rows_per_second)
    run.result.compare(name, "rows", GATEWAY, DIRECT, Target("at least", case.least))
    for peer in peers:
        run.result.compare(name, "rows", peer.name, DIRECT)
    run.result.check(name, "failed", GATEWAY, NO_FAILURES)

    for process in (gateway, *peers, *pool.servers):
        process.kill()


def measure(run: Run) -> None:
    seconds = run.seconds(2)
    run.result.method = f"""
        Unless a case says otherwise there are two servers, one twice as fast as its batch times. A
        short sweep finds the concurrency at which each does most when loadgen calls it directly.
        All of them at that concurrency and Tidegate then alternate, in {run.repeats} repeat(s) of
        {seconds:g} s after a warm-up of {WARMUP:g} s. Tidegate is given only the addresses, a
        server's `gpus` if it has several, and {LEARNING:g} s of traffic before the first run.

        Throughput comes from the models' own logs of their batches. A batch that straddles the
        start or end of the measurement counts in proportion, which keeps short runs accurate.
        With several models, a row counts in proportion to its time, so that no mix of them
        gains by favouring the cheap one."""
    run.result.columns = {"rows": "Rows/s", "failed": "Failed"}
    run.result.plots = PLOTS
    for name in run.cases:
        measure_case(run, name, CASES[name], seconds)


BENCHMARK = Benchmark("saturation", "throughput against the servers' own", measure, list(CASES), 1)

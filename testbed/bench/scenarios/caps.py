"""The GPU time of a backlogged tenant, against its cap."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bench import tenants
from bench.layouts import OWN_MODELS
from bench.pool import MIXED_ROWS, Pool, busy_percent, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.tenants import CHEAP, COSTLY, Groups, Record, Tenant, Visit
from harness.gateway import Gateway

SECONDS = 8
ALONE = {f"cap-{cap:g}": cap for cap in (0.25, 0.5, 1.5)}
# In proportion to the cap, so that the backlog lasts about a second in every case.
IN_FLIGHT_PER_GPU = 64
# Half of what a tenant would get by its weight, so that the cap is what holds it.
SHARED_CAP = 0.5


@dataclass(frozen=True)
class Shared:
    capped: Sequence[Tenant]
    other: Tenant
    groups: Groups = field(default_factory=dict)


# A shorter backlog, which need not drain for so long at the cap after each run.
FEWER = replace(COSTLY, in_flight=16)
SHARED = {
    "cap-costly": Shared([FEWER.having(cap=SHARED_CAP)], CHEAP),
    "cap-cheap": Shared([CHEAP.having(cap=SHARED_CAP)], COSTLY),
    "cap-group": Shared(tenants.members("many", 4, FEWER), CHEAP, {"many": {"cap": SHARED_CAP}}),
}
PLOTS = [
    Plot("Does a tenant get its cap, by the time that the models slept?", "gpus"),
    Plot("And by what the servers report?", "stats_gpus"),
]


def gpus_by_statistics(pool: Pool, model: str, start: float, end: float) -> float:
    """Between two times, in seconds from now."""
    began, readings = time.monotonic(), []
    for at in (start, end):
        time.sleep(max(0, began + at - time.monotonic()))
        readings.append((pool.batch_seconds(model), time.monotonic()))
    (before, first), (after, last) = readings
    return (after - before) / (last - first)


def measure_alone(run: Run, names: Sequence[str]) -> None:
    pool, start = mixed_pool(run), tenants.warmup(run)
    end = start + run.seconds(SECONDS)
    run.note(
        f"{', '.join(names)}: {describe_mixed(pool)} One capped tenant has them to itself. It "
        f"keeps {IN_FLIGHT_PER_GPU} requests of 1 to 31 rows in flight for each GPU of its cap, "
        "which uncapped would occupy every server."
    )
    for _, name, cap in run.rounds({name: ALONE[name] for name in names}):
        tenant = Tenant("scan", MIXED_ROWS, round(IN_FLIGHT_PER_GPU * cap), {"cap": cap})
        with tenants.front(run, pool, [tenant]) as gateway:
            reading = run.lab.background(gpus_by_statistics, pool, tenant.model, start, end)
            record = tenants.play(run, pool, gateway, [Visit(tenant, 0, end)])
            values = figures(record, gateway, [tenant], cap, start, end)
        values["stats_gpus"] = reading.result()
        values["stats_off"] = 100 * abs(values["stats_gpus"] / cap - 1)
        run.record(name, GATEWAY, *record.outcomes, **values)
    for name in names:
        for column in ("off", "stats_off"):
            run.result.check(name, column, GATEWAY, Target("at most", 5, every_repeat=True))
    pool.kill()


def measure_shared(run: Run, names: Sequence[str]) -> None:
    pool, start = OWN_MODELS.start(run), tenants.warmup(run, shared=True)
    end = start + run.seconds(SECONDS)
    run.note(f"{', '.join(names)}: there are {OWN_MODELS}.")
    for _, name, case in run.rounds({name: SHARED[name] for name in names}):
        everyone = [*case.capped, case.other]
        run.note(f"{name}: {tenants.describe(everyone, case.groups)}.")
        with tenants.front(run, pool, everyone, case.groups) as gateway:
            record = tenants.play(run, pool, gateway, [Visit(each, 0, end) for each in everyone])
            values = figures(record, gateway, case.capped, SHARED_CAP, start, end)
        run.record(name, GATEWAY, *record.outcomes, **values)
    for name in names:
        run.result.check(name, "off", GATEWAY, Target("at most", 10, every_repeat=True))


def figures(
    record: Record, gateway: Gateway, capped: Sequence[Tenant], cap: float, start: float, end: float
) -> dict[str, float]:
    gpus = sum(record.gpus(tenant, start, end) for tenant in capped)
    return {
        "gpus": gpus,
        "off": 100 * abs(gpus / cap - 1),
        "busy": busy_percent(record.batches, record.pool.gpus, start, end),
        "batch_ms": 1000 * record.gpu_seconds(None) / len(record.batches),
        "rows": record.rows_per_second(start, end),
        "accounted": statistics.mean(record.accounted(gateway, tenant) for tenant in capped),
    }


def measure(run: Run) -> None:
    result = run.result
    result.method = f"""
        A capped tenant or group keeps a backlog, as listed below the tables: alone on servers with
        one model, or beside an uncapped tenant whose model shares the GPUs. It is measured for
        {run.seconds(SECONDS):g} s after a warm-up of {tenants.warmup(run):g} s, or of
        {tenants.warmup(run, shared=True):g} s beside another. Failures count from the first request
        to the last.

        {tenants.GROUND_TRUTH} {tenants.ACCOUNTED}

        The servers keep a second record, Triton's `batch_stats`, and a tenant alone is held to
        both. That one is all that a gateway can see. It includes what the Python backend does
        around each sleep, so it lies above the logs, and more so the shorter the batches are. On a
        shared GPU it also includes the wait for the other model, and so is left out."""
    result.columns = {
        "gpus": "GPUs by logs",
        "off": "Off by logs, %",
        "stats_gpus": "GPUs by statistics",
        "stats_off": "Off by statistics, %",
        "busy": "GPUs busy, %",
        "batch_ms": "Mean batch, ms",
        "rows": "Rows/s",
        "accounted": "Accounted",
        "failed": "Failed",
    }
    result.plots = PLOTS

    if names := [name for name in run.cases if name in ALONE]:
        measure_alone(run, names)
    if names := [name for name in run.cases if name in SHARED]:
        measure_shared(run, names)
    for name in run.cases:
        result.check(name, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("caps", "a tenant's GPU time against its cap", measure, [*ALONE, *SHARED], 1)

"""The GPU time of a backlogged tenant, against its cap."""

import time

from bench import tenants
from bench.pool import MIXED_ROWS, Pool, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.tenants import Tenant, Visit

CASES = {f"cap-{cap:g}": cap for cap in (0.25, 0.5, 1.5)}
# In proportion to the cap, so that the backlog lasts about a second in every case.
IN_FLIGHT_PER_GPU = 64
PLOTS = [
    Plot("Does a tenant get its cap, by what the servers report?", "stats_gpus"),
    Plot("And by the time that the models slept?", "gpus"),
]


def gpus_by_statistics(pool: Pool, model: str, start: float, end: float) -> float:
    """Between two times, in seconds from now."""
    began, readings = time.monotonic(), []
    for at in (start, end):
        time.sleep(max(0, began + at - time.monotonic()))
        readings.append((pool.batch_seconds(model), time.monotonic()))
    (before, first), (after, last) = readings
    return (after - before) / (last - first)


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run)
    start, seconds = tenants.warmup(run), run.seconds(10)
    end = start + seconds
    result.method = f"""
        {describe_mixed(pool)} One capped tenant has them to itself. It keeps {IN_FLIGHT_PER_GPU}
        requests of 1 to 31 rows in flight for each GPU of its cap, which uncapped would occupy
        every server. It is measured for {seconds:g} s after a warm-up of {start:g} s,
        {run.repeats} times. Failures count from the first request to the last.

        {tenants.GROUND_TRUTH} {tenants.ACCOUNTED}

        The servers keep a second record, Triton's `batch_stats`, and the cap is held to both. That
        one is all that a gateway can see. It includes what the Python backend does around each
        sleep, so it lies above the logs, and more so the shorter the batches are."""
    result.columns = {
        "gpus": "GPUs by logs",
        "off": "Off by logs, %",
        "stats_gpus": "GPUs by statistics",
        "stats_off": "Off by statistics, %",
        "batch_ms": "Mean batch, ms",
        "rows": "Rows/s",
        "accounted": "Accounted",
        "failed": "Failed",
    }
    result.plots = PLOTS

    for _, case, cap in run.rounds({case: CASES[case] for case in run.cases}):
        tenant = Tenant("scan", MIXED_ROWS, round(IN_FLIGHT_PER_GPU * cap), {"cap": cap})
        with tenants.front(run, pool, [tenant]) as gateway:
            reading = run.lab.background(gpus_by_statistics, pool, tenant.model, start, end)
            record = tenants.play(run, pool, gateway, [Visit(tenant, 0, end)])
            accounted = record.accounted(gateway, tenant)
        gpus, stats_gpus = record.gpus(tenant, start, end), reading.result()
        run.record(
            case,
            GATEWAY,
            *record.outcomes,
            gpus=gpus,
            off=100 * abs(gpus / cap - 1),
            stats_gpus=stats_gpus,
            stats_off=100 * abs(stats_gpus / cap - 1),
            batch_ms=1000 * record.gpu_seconds(tenant) / len(record.batches),
            rows=record.rows_per_second(start, end),
            accounted=accounted,
        )
    for case in run.cases:
        for column in ("off", "stats_off"):
            result.check(case, column, GATEWAY, Target("at most", 5, every_repeat=True))
        result.check(case, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("caps", "a tenant's GPU time against its cap", measure, list(CASES), 2)

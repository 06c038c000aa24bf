"""The GPU time of a backlogged tenant, against its cap."""

from bench import tenants
from bench.pool import MIXED_ROWS, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Target
from bench.run import Benchmark, Run
from bench.tenants import Tenant, Visit

CASES = {f"cap-{cap:g}": cap for cap in (0.25, 0.5, 1.5)}
# In proportion to the cap, so that the backlog lasts about a second in every case.
IN_FLIGHT_PER_GPU = 64


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run)
    start, seconds = tenants.warmup(run), run.seconds(10)
    end = start + seconds
    result.method = f"""
        {describe_mixed(pool)} One capped tenant has them to itself. It keeps {IN_FLIGHT_PER_GPU}
        requests of 1 to 31 rows in flight for each GPU of its cap, which uncapped would occupy
        every server. It is measured for {seconds:g} s after a warm-up of {start:g} s,
        {run.repeats} times. Failures count from the first request to the last.

        {tenants.GROUND_TRUTH} {tenants.ACCOUNTED}"""
    result.columns = {
        "gpus": "GPUs used",
        "off": "Off the cap, %",
        "rows": "Rows/s",
        "accounted": "Accounted",
        "failed": "Failed",
    }

    for _, case, cap in run.rounds({case: CASES[case] for case in run.cases}):
        tenant = Tenant("scan", MIXED_ROWS, round(IN_FLIGHT_PER_GPU * cap), {"cap": cap})
        with tenants.front(run, pool, [tenant]) as gateway:
            record = tenants.play(run, pool, gateway, [Visit(tenant, 0, end)])
            accounted = record.accounted(gateway, tenant)
        gpus, rows = record.gpus(tenant, start, end), record.rows_per_second(start, end)
        values = dict(gpus=gpus, off=100 * abs(gpus / cap - 1), rows=rows, accounted=accounted)
        run.record(case, GATEWAY, *record.outcomes, **values)
    for case in run.cases:
        result.check(case, "off", GATEWAY, Target("at most", 5, every_repeat=True))
        result.check(case, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("caps", "a tenant's GPU time against its cap", measure, list(CASES), 2)

"""The latency of a tenant with one request in flight, beside a flood."""

from bench import tenants, traffic
from bench.pool import describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Figure, Plot, Target
from bench.run import Benchmark, Run
from bench.tenants import FLOOD, FLOOD_SPEEDS, Tenant, Visit
from bench.traffic import Load

CASE, IDLE = "flood", "an idle server"
LIGHT = Tenant("light", rows=16, in_flight=1)
# The light tenant starts a little late, and its last request must still meet the flood.
OVERRUN = 0.3
PLOTS = [
    Plot("How long does a light tenant's usual request take beside a flood?", "p50"),
    Plot("And its slowest?", "p99"),
]


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run, FLOOD_SPEEDS)
    start, seconds = tenants.warmup(run), run.seconds(10)
    end = start + seconds
    result.method = f"""
        {describe_mixed(pool)} One tenant keeps {FLOOD.in_flight} requests of {FLOOD.rows} rows in
        flight. After {start:g} s another joins for {seconds:g} s, with one request of {LIGHT.rows}
        rows at a time. Both have default settings, and each of the {run.repeats} repeats has a new
        gateway.

        The light tenant's p99 is divided by the median time of the same request sent straight to
        an idle server, so the gateway's own overhead counts against it. With so few requests, p99
        is the slowest or nearly so. Rows/s is both tenants' together, from the models' own logs:
        it shows what throughput the latency costs."""
    result.columns = {
        **{name: f"{name}, ms" for name in ("p50", "p99", "max")},
        "requests": "Requests",
        "rows": "Rows/s",
        "failed": "Failed",
    }
    result.plots = PLOTS

    def latencies(outcome: traffic.Outcome) -> dict[str, float]:
        values = {name: outcome.latency_ms(name) for name in ("p50", "p99", "max")}
        return {**values, "requests": outcome.report["requests"]}

    ratios = []
    for _ in range(run.repeats):
        alone = Load(LIGHT.model, str(LIGHT.rows), concurrency=1, count=30)
        idle = traffic.send(pool.addresses[0], alone, pool.addresses)
        run.record(CASE, IDLE, idle, **latencies(idle))

        visits = [Visit(LIGHT, start, end), Visit(FLOOD, 0, end + OVERRUN)]
        with tenants.front(run, pool, [LIGHT, FLOOD]) as gateway:
            record = tenants.play(run, pool, gateway, visits)
        light, rows = record.outcomes[0], record.rows_per_second(start, end)
        run.record(CASE, GATEWAY, *record.outcomes, **latencies(light), rows=rows)
        ratios.append(light.latency_ms("p99") / idle.latency_ms("p50"))
    name = f"p99 of {GATEWAY} / p50 of {IDLE}"
    result.figures.append(Figure(CASE, name, ratios, Target("at most", 7)))
    result.check(CASE, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark(
    "light-latency", "a light tenant's latency beside a flood", measure, repeats=2
)

"""A burst through a gateway that has learned nothing yet."""

from dataclasses import replace

from bench import traffic
from bench.pool import DIRECT, MIXED_ROWS, capacity_probe, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load

CASE = "burst"
PLOTS = [Plot("How long does a burst take through a proxy that has just started?", "seconds")]


def measure(run: Run) -> None:
    result, pool, count = run.result, mixed_pool(run), 100 if run.quick else 1000
    result.method = f"""
        {describe_mixed(pool)} A newly started proxy gets {count:,} gRPC requests at once, each of
        1 to 31 rows. The time runs from the first send to the last reply.

        The ideal time is the burst's rows divided by the pool's capacity. That is measured in each
        of the {run.repeats} repeats, directly on the servers, each at its best concurrency."""
    result.columns = {"seconds": "Seconds", "rows": "Rows/s", "failed": "Failed"}
    result.plots = PLOTS

    load = Load("sleeper", MIXED_ROWS)
    measure_capacity = capacity_probe(run, pool, CASE, load)
    for repeat in range(run.repeats):
        capacity = measure_capacity()
        burst = replace(load, concurrency=count, count=count, connections=8, seed=1 + repeat)
        peer = run.reference_peer(pool.addresses)
        proxies: dict[str, Proxy] = {GATEWAY: run.lab.front(*pool.servers), peer.name: peer}
        for name, proxy in proxies.items():
            outcome = traffic.send(proxy.address, burst, pool.addresses)
            proxy.kill()
            seconds, rate = outcome.report["seconds"], outcome.report["items_per_second"]
            run.record(CASE, name, outcome, seconds=seconds, rows=rate)
            if name == GATEWAY:
                # The client's count of rows, so that work done twice earns nothing.
                work = seconds * rate
        rate = capacity.rows_per_second
        run.record(CASE, DIRECT, *capacity.outcomes, seconds=work / rate, rows=rate)

    result.compare(CASE, "seconds", GATEWAY, DIRECT, Target("at most", 1.15))
    result.compare(CASE, "seconds", peer.name, DIRECT)
    result.check(CASE, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("cold-start", "a burst through a fresh gateway", measure)

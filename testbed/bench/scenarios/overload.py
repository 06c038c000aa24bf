"""Goodput when twice the capacity is offered with a deadline."""

from dataclasses import replace

from bench import traffic
from bench.peers import HAProxy, Tuning
from bench.pool import DIRECT, MIXED_ROWS, capacity_probe, describe_mixed, mixed_pool
from bench.result import GATEWAY, Plot, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load

CASE = "twice capacity"
MEAN_ROWS = 16
DEADLINE = 1.0
# Two full batches and a little more. The slowest server clears that in a third of the deadline.
TUNED_MAXCONN = 10
PLOTS = [
    Plot("How much is answered in time at twice the capacity?", "rows"),
    Plot("How long do those answers take?", "p50"),
]


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run)
    seconds, warmup = run.seconds(5), 0.2 if run.quick else 2 * DEADLINE
    result.method = f"""
        {describe_mixed(pool)} Requests of 1 to 31 rows arrive over gRPC as a Poisson process, at
        twice the pool's capacity, each with a deadline of {DEADLINE:g} s. Goodput is the rows
        answered in time, over {seconds:g} s that follow {warmup:g} s in which the backlog builds.

        Capacity is measured in each of the {run.repeats} repeats, directly on the servers, each at
        its best concurrency. About half of all requests must fail, whatever the proxy does."""
    result.columns = {"rows": "Goodput, rows/s", "p50": "p50, ms", "failed": "Failed"}
    result.plots = PLOTS

    load = Load("sleeper", MIXED_ROWS, connections=4)
    measure_capacity = capacity_probe(run, pool, CASE, load)
    limits = (TUNED_MAXCONN,) * len(pool.speeds)
    tuning = Tuning(pool.speeds, limits, queue_timeout_ms=round(DEADLINE * 500))
    run.note(
        f"HAProxy hand-tuned has weights by speed and {tuning}, and refuses what has waited "
        "for half the deadline."
    )
    peer = run.reference_peer(pool.addresses)
    proxies: dict[str, Proxy] = {
        GATEWAY: run.lab.front(*pool.servers),
        peer.name: peer,
        "HAProxy hand-tuned": run.peer(
            HAProxy(run.lab.path("peer"), pool.addresses, tuning=tuning)
        ),
    }

    load = replace(load, seconds=seconds, warmup=warmup, timeout=DEADLINE)
    for repeat, name, proxy in run.rounds(proxies):
        if len(result.values(CASE, DIRECT, "rows")) == repeat:
            capacity = measure_capacity()
            run.record(CASE, DIRECT, *capacity.outcomes, rows=capacity.rows_per_second)
            load = replace(load, rate=2 * capacity.rows_per_second / MEAN_ROWS, seed=1 + repeat)
        ledger = traffic.Ledger(pool.addresses, load.model)
        report = traffic.generate(proxy.address, load)
        traffic.await_idle(pool.addresses, load.model, quiet=0.3)
        # No goodput at all is a possible result here, not a broken run.
        outcome = ledger.confirm(report, allow_none=True)
        latency = {"p50": outcome.latency_ms("p50")} if report["requests"] else {}
        run.record(CASE, name, outcome, rows=report["items_per_second"], **latency)
    for name in proxies:
        target = Target("at least", 0.95) if name == GATEWAY else None
        result.compare(CASE, "rows", name, DIRECT, target)


BENCHMARK = Benchmark("overload", "goodput at twice capacity, with deadlines", measure)

"""How long requests are held up by a server that stops without closing its connections."""

import signal

from bench import traffic
from bench.pool import MIXED_ROWS, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Ledger, Load
from harness.gateway import Gateway
from harness.triton import Triton
from harness.waiting import wait_until

CASE = "SIGSTOP"
IN_FLIGHT = 32
TIMEOUT = 20
PLOTS = [Plot("How long is a request held up when its server stops?", "longest")]


def stop_under_load(run: Run, gateway: Gateway, servers: list[Triton], victim: Triton) -> None:
    # A fixed count, so that every request is waited for, however late.
    count = 200 if run.quick else 1500
    load = Load("sleeper", MIXED_ROWS, concurrency=IN_FLIGHT, count=count, timeout=TIMEOUT)
    ledger = Ledger([server.address for server in servers], load.model)
    call = run.lab.background(traffic.generate, gateway.address, load)
    wait_until(lambda: call.done() or ledger.served() >= count // 4, "a quarter of the load")
    victim.signal(signal.SIGSTOP)
    try:
        report = call.result()
    finally:
        victim.signal(signal.SIGCONT)
    outcome = ledger.confirm(report)
    longest = outcome.latency_ms("max") / 1000
    run.record(CASE, GATEWAY, outcome, longest=longest, p50=outcome.latency_ms("p50"))


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run)
    result.method = f"""
        {describe_mixed(pool)} loadgen keeps {IN_FLIGHT} gRPC requests in flight through a gateway
        with default settings. A quarter of the way through, one server gets SIGSTOP, and it stays
        stopped until every request has ended. A request fails after {TIMEOUT} s, and latencies
        are those of the requests that succeeded.

        Each of the {run.repeats} repeats has a new gateway and stops the next server, the fastest
        first."""
    result.columns = {"longest": "Longest latency, s", "p50": "p50, ms", "failed": "Failed"}
    result.plots = PLOTS

    for repeat in range(run.repeats):
        gateway = run.lab.front(*pool.servers)
        stop_under_load(run, gateway, pool.servers, pool.servers[-1 - repeat % len(pool.servers)])
        gateway.kill()
        traffic.await_idle(pool.addresses, "sleeper", quiet=0.3)
    result.check(CASE, "longest", GATEWAY, Target("at most", 5, every_repeat=True))
    result.check(CASE, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("rescue", "the delay when a server stops under load", measure)

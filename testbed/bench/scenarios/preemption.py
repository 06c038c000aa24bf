"""What the survivors do when most of a pool is killed at once."""

import signal
import time
from dataclasses import dataclass

from bench import traffic
from bench.pool import DIRECT, Pool, confirm
from bench.recipes import sleeper
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load

SERVERS, SURVIVORS, CALLERS = 6, 2, 300
SECONDS = 4
PLOTS = [Plot("How fast are the two servers that are left?", "rows")]


@dataclass(frozen=True)
class Case:
    fixed_ms: float
    row_ms: float
    max_rows: int
    rows: int  # Of a request.


CASES = {
    "long-batches": Case(fixed_ms=100, row_ms=1, max_rows=64, rows=2),
    # Few requests to a batch, or the CPU would be the limit for six servers.
    "short-batches": Case(fixed_ms=10, row_ms=0.5, max_rows=8, rows=4),
}


def preempt(run: Run, name: str, lead: float, seconds: float) -> None:
    case = CASES[name]
    recipe = sleeper(fixed_ms=case.fixed_ms, row_ms=case.row_ms, max_batch_size=case.max_rows)
    pool = Pool(run, [1] * SERVERS, recipe)
    survivors, doomed = pool.first(SURVIVORS), pool.servers[SURVIVORS:]
    pool.warm_up("sleeper")
    gateway = run.lab.gateway(pool.config())

    pool.take_batches()
    # It outlasts the measurement, so that the backlog does.
    load = Load("sleeper", str(case.rows), concurrency=CALLERS, seconds=lead + seconds + 0.2)
    call = run.lab.background(traffic.generate, gateway.address, load)
    time.sleep(lead)
    killed = time.monotonic()
    for server in doomed:
        server.signal(signal.SIGKILL)
    for server in doomed:
        server.kill()
    report = call.result()
    gateway.kill()

    logs = pool.take_batches()
    if not all(logs[SURVIVORS:]):
        raise RuntimeError("a server was killed before it had done any work")
    outcome = confirm(report, [batch for log in logs for batch in log])
    left = [batch for log in logs[:SURVIVORS] for batch in log]
    rows = pool.rows(left, killed, killed + seconds) / seconds
    run.record(name, GATEWAY, outcome, rows=rows, longest=outcome.latency_ms("max") / 1000)

    three_batches = 3 * case.max_rows // case.rows
    direct = Load("sleeper", str(case.rows), warmup=0.4, seconds=min(seconds, 1.2))
    alone = survivors.alone([direct], [three_batches] * SURVIVORS)
    run.record(name, DIRECT, *alone.outcomes, rows=alone.rows_per_second)
    pool.kill()


def measure(run: Run) -> None:
    result, lead, seconds = run.result, 1 if run.quick else 2, run.seconds(SECONDS)
    result.method = f"""
        {CALLERS} callers keep {SERVERS} equal servers busy through a gateway with default settings.
        After {lead} s, all but {SURVIVORS} get SIGKILL together. The survivors' rows are counted in
        their own logs, over the {seconds:g} s from that moment. They are compared with what the
        same two then do when loadgen saturates them directly."""
    result.columns = {"rows": "Rows/s", "longest": "Longest latency, s", "failed": "Failed"}
    result.plots = PLOTS

    for name in run.cases:
        case = CASES[name]
        run.note(
            f"{name}: {case.rows}-row requests; a batch of up to {case.max_rows} takes "
            f"{case.fixed_ms:g} + {case.row_ms:g} * rows ms."
        )
        for _ in range(run.repeats):
            preempt(run, name, lead, seconds)
        result.compare(name, "rows", GATEWAY, DIRECT, Target("at least", 0.8, every_repeat=True))
        result.check(name, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("preemption", "four of six servers killed at once", measure, list(CASES), 1)

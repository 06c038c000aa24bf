"""Where a backlog waits when Triton cannot merge its requests."""

import time

from bench import workloads
from bench.pool import DIRECT, Pool, busy_percent, confirm
from bench.recipes import sleeper
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from harness.address import Address
from harness.triton import Triton

CASE, MODEL = "unmergeable", "sleeper"
CALLERS, WIDTHS, PREFERRED = 100, range(20, 71), 150
FIXED_MS, ROW_MS = 5, 0.5
PLOTS = [Plot("Does the backlog stay out of Triton?", "ratio", log_y=True)]


def nanoseconds(server: Triton) -> tuple[int, int]:
    """That all requests so far have queued, and computed."""
    (version,) = server.statistics(MODEL)
    stats = version["inference_stats"]
    phases = ("compute_input", "compute_infer", "compute_output")
    return stats["queue"]["ns"], sum(stats[phase]["ns"] for phase in phases)


def flood(run: Run, pool: Pool, subject: str, target: Address, warmup: float, span: float) -> None:
    mix = [{"weight": 1, "batch": "3:10", "shapes": {"INPUT": [width]}} for width in WIDTHS]
    callers = {"model": MODEL, "concurrency": CALLERS, "mix": mix}
    (server,) = pool.servers
    pool.take_batches()
    call = run.lab.background(workloads.generate, run, target, [callers], warmup + span)
    time.sleep(warmup)
    start, (queued_before, computed_before) = time.monotonic(), nanoseconds(server)
    time.sleep(span)
    end, (queued, computed) = time.monotonic(), nanoseconds(server)
    report = call.result()
    (batches,) = pool.take_batches()
    run.record(
        CASE,
        subject,
        confirm(report, batches),
        ratio=(queued - queued_before) / (computed - computed_before),
        busy=busy_percent(batches, pool.gpus, start, end),
        rows=pool.rows(batches, start, end) / (end - start),
    )


def measure(run: Run) -> None:
    result, warmup, seconds = run.result, 0.4 if run.quick else 1.5, run.seconds(2.5)
    result.method = f"""
        One server has a model of variable width with a preferred batch size of {PREFERRED}, whose
        batches take {FIXED_MS} + {ROW_MS} * rows ms. {CALLERS} callers send 3 to 10 rows of a width
        from {WIDTHS[0]} to {WIDTHS[-1]}, and Triton merges only neighbours of equal width. A
        gateway that waits for full batches would move the whole backlog into Triton, where nothing
        is fair and nothing can be moved.

        Queue and compute times are from Triton's statistics, and the rest from the model's log,
        over {seconds:g} s after a warm-up of {warmup:g} s. The gateway has default settings."""
    result.columns = {
        "ratio": "Triton's queue time / compute time",
        "busy": "GPU busy, %",
        "rows": "Rows/s",
        "failed": "Failed",
    }
    result.plots = PLOTS

    recipe = sleeper(
        fixed_ms=FIXED_MS, row_ms=ROW_MS, width=-1, max_batch_size=256, preferred_sizes=[PREFERRED]
    )
    pool = Pool(run, [1], recipe)
    targets = {GATEWAY: run.lab.gateway(pool.config()).address, DIRECT: pool.addresses[0]}
    for _, subject, target in run.rounds(targets):
        flood(run, pool, subject, target, warmup, seconds)
    result.check(CASE, "ratio", GATEWAY, Target("at most", 4, every_repeat=True))
    # Starving the server would keep its queue short too.
    result.compare(CASE, "rows", GATEWAY, DIRECT)
    result.check(CASE, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("shapes", "Triton's queue when requests cannot merge", measure, [CASE], 1)

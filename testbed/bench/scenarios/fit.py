"""The emulated T4's throughput beside that of a real one."""

import statistics

from bench import emulated
from bench.result import Figure, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.emulator import Emulator

REAL, EMULATED, LOOPBACK = "Published T4", "Emulated T4", "Loopback alone"

# Rows a second, measured by the CMS collaboration for arXiv:2402.15366.
SIZES = (1, 4, 8, 16, 32, 64, 128)
PUBLISHED = {
    emulated.PARTICLENET: (881, 1578, 1817, 2011, 2141, 2208, 2223),
    "deeptau_nosplit": (354, 1127, 1306, 1445, 1434, 1555, 1562),
    "deepmet": (1322, 3748, 4583, 4670, 4694, 4563, 4352),
}
IN_FLIGHT = 4
# The sizes from which the timings in emulator/models.toml were derived.
FITTED = {emulated.PARTICLENET: (4, 64), "deeptau_nosplit": (4, 64), "deepmet": (4, 16)}
JUDGED_FROM, TOLERANCE = 4, 15
# A GPU that is less busy than this, in percent, is waiting for its requests to arrive.
BUSY = 95
# The largest requests take so long that a run must be stretched to hold a few rounds of them.
SECONDS, LEAST_ROUNDS = 0.9, 4


def case_name(model: str, rows: int) -> str:
    return f"{model}, {rows}"


def measure_size(run: Run, servers: dict[str, Emulator], model: str, rows: int) -> None:
    case, published = case_name(model, rows), PUBLISHED[model][SIZES.index(rows)]
    one_round = IN_FLIGHT * rows / published
    count = IN_FLIGHT * max(round(run.seconds(SECONDS) / one_round), LEAST_ROUNDS)
    load = Load(model, str(rows), concurrency=IN_FLIGHT, warmup=0.1 + one_round, count=count)
    row_mb = emulated.profile(servers[EMULATED], model).row_bytes / 1e6
    for _ in range(run.repeats):
        run.result.record(case, REAL, None, size=rows, rows=published, mb=published * row_mb)
    for _, subject, server in run.rounds(servers):
        before = emulated.done(server, model)
        outcome = emulated.send(server.address, load, server)
        work = emulated.done(server, model) - before
        rate = IN_FLIGHT * rows / (outcome.latency_ms("mean") / 1000)
        values = {"size": rows, "rows": rate, "mb": rate * row_mb}
        if subject == EMULATED:
            values["off"] = 100 * (rate / published - 1)
            values["own_off"] = 100 * (work.rows / work.seconds / published - 1)
            values["busy"] = 100 * rate * work.seconds / work.rows
            values["per_batch"] = work.rows / rows / work.batches
        run.record(case, subject, outcome, **values)


def judge(run: Run, model: str, sizes: list[int]) -> None:
    def median(rows: int, subject: str, column: str) -> float:
        return statistics.median(run.result.values(case_name(model, rows), subject, column))

    result = run.result
    for rows in sizes:
        if rows >= JUDGED_FROM and rows not in FITTED[model]:
            case = case_name(model, rows)
            off = [abs(value) for value in result.values(case, EMULATED, "off")]
            result.figures.append(Figure(case, "Off, %", off, Target("at most", TOLERANCE)))
    result.check_failures(model, [case_name(model, rows) for rows in sizes], [EMULATED])

    starved = [rows for rows in sizes if median(rows, EMULATED, "busy") < BUSY]
    limit = "The profile is the limit at every size."
    if starved:
        needed = max(median(rows, REAL, "mb") for rows in starved)
        carried = statistics.median(median(rows, LOOPBACK, "mb") for rows in starved)
        limit = (
            f"Loopback, not the profile, is the limit at {', '.join(map(str, starved))} rows. The "
            f"published rates there need up to {needed:,.0f} MB/s, and loopback alone carries "
            f"about {carried:,.0f}."
        )
    run.note(f"{model} is fitted on sizes {' and '.join(map(str, FITTED[model]))}. {limit}")


def measure(run: Run) -> None:
    result = run.result
    result.servers = "emulated; only the published rows are of a real T4"
    result.method = f"""
        The published figures are the CMS collaboration's, for arXiv:2402.15366, with the data in
        the repository `yongbinfeng/SONIC_miniAOD_paper_2022`. They are of one Tesla T4 with dynamic
        batching and {IN_FLIGHT} requests in flight; ParticleNet is its ONNX build. The emulator's
        two timings for each model come from two of them, as docs/emulator.md shows. The other
        sizes from {JUDGED_FROM} up are held to {TOLERANCE}%.

        loadgen keeps {IN_FLIGHT} requests of full-size tensors in flight over gRPC, with no
        gateway. After a warm-up it sends as many as the real T4 served in
        {run.seconds(SECONDS):g} s, and at least {IN_FLIGHT * LEAST_ROUNDS}. This is done
        {run.repeats} times. Throughput is the rows in flight over the mean latency, by Little's
        law, since replies leave in batches and so short a run has few of them.

        "{LOOPBACK}" is the same load on an emulator that answers at once, and so the most that
        this machine can move. Loopback is called the limit where it left the emulated GPU less than
        {BUSY}% busy. "Profile off" leaves that waiting out: it is computed from the profile, at the
        batch sizes that were observed. The fit expects two requests in a batch."""
    result.columns = {
        "size": "Rows a request",
        "rows": "Rows/s",
        "off": "Off, %",
        "own_off": "Profile off, %",
        "mb": "MB/s",
        "busy": "GPU busy, %",
        "per_batch": "Requests a batch",
        "failed": "Failed",
    }
    result.plots = [
        Plot(
            f"Is the emulated T4 as fast as a real one, for {model}?",
            "rows",
            x="size",
            cases=[case_name(model, rows) for rows in SIZES],
            # ParticleNet's rows are so small that loopback's line would flatten the others.
            subjects=[REAL, EMULATED] if model == emulated.PARTICLENET else [],
            log_x=True,
        )
        for model in PUBLISHED
    ]
    servers = {
        EMULATED: emulated.start(run, "t4", run.cases),
        LOOPBACK: emulated.start(run, "instant", run.cases),
    }
    for model in run.cases:
        most = emulated.profile(servers[EMULATED], model).max_rows
        if most < SIZES[-1]:
            run.note(f"{model} takes at most {most} rows, so larger published sizes are left out.")
        sizes = [rows for rows in (SIZES[1:3] if run.quick else SIZES) if rows <= most]
        for rows in sizes:
            measure_size(run, servers, model, rows)
        judge(run, model, sizes)


BENCHMARK = Benchmark("fit", "the emulated T4 beside a real one", measure, list(PUBLISHED), 2)

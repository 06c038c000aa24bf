"""Two groups with unequal work and a pool each, with and without leave to use the other's."""

import statistics

from bench import traffic
from bench.pool import Pool, describe_mixed, mixed_pool
from bench.result import NO_FAILURES, Plot
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.gateway import ANY_PORTS

WITH, WITHOUT = "With migration", "Without migration"
# The key by which each endpoint names its own pool.
AFFINITY = {WITH: "prefer", WITHOUT: "pools"}
HEAVY, LIGHT = "heavy", "light"
SERVERS_EACH, SPEED = 2, 2.0
MODEL, ROWS, IN_FLIGHT = "sleeper", 16, 64
# Roughly what the servers take together. It sets only how long a run lasts.
REQUESTS_PER_SECOND = 240
# The heavy group's part of the requests, in percent.
CASES = {f"{part}:{100 - part}": part for part in (50, 65, 80, 95)}
PLOTS = [
    Plot("When is all the work done?", "seconds", x="skew"),
    Plot("How long do the GPUs stand idle until then?", "idle", x="skew"),
    Plot("Does the light group pay for it?", "light_seconds", x="skew"),
]


def measure_once(run: Run, pool: Pool, case: str, subject: str, requests: int) -> None:
    homes = {HEAVY: pool.addresses[:SERVERS_EACH], LIGHT: pool.addresses[SERVERS_EACH:]}
    heavy = round(requests * CASES[case] / 100)
    counts = {HEAVY: heavy, LIGHT: requests - heavy}
    gateway = run.lab.gateway(
        {
            "pools": {name: {"backends": [each.grpc for each in homes[name]]} for name in homes},
            "endpoints": {name: {**ANY_PORTS, AFFINITY[subject]: [name]} for name in homes},
        }
    )
    pool.take_batches()
    calls = [
        run.lab.background(
            traffic.send,
            gateway.endpoints[name],
            Load(MODEL, str(ROWS), concurrency=IN_FLIGHT, count=count, id_prefix=name),
            pool.addresses,
        )
        for name, count in counts.items()
    ]
    outcomes = [call.result() for call in calls]
    gateway.kill()

    logs = pool.take_batches()
    batches = [batch for log in logs for batch in log]
    # The groups share servers, so each one's own count of what was served proves nothing.
    if (ran := len({request for batch in batches for request in batch["ids"]})) != requests:
        raise RuntimeError(f"the servers ran {ran} of {requests} requests")
    start = min(batch["start"] for batch in batches)
    ends = {
        name: max(
            batch["start"] + batch["seconds"] - start
            for batch in batches
            if any(request.startswith(name) for request in batch["ids"])
        )
        for name in homes
    }
    seconds = max(ends.values())
    idle = len(logs) * seconds - sum(batch["seconds"] for batch in batches)
    away = sum(
        not request.startswith(HEAVY if server in homes[HEAVY] else LIGHT)
        for server, log in zip(pool.addresses, logs, strict=True)
        for batch in log
        for request in batch["ids"]
    )
    run.record(
        case,
        subject,
        *outcomes,
        skew=CASES[case],
        seconds=seconds,
        idle=idle,
        idle_part=100 * idle / (len(logs) * seconds),
        light_seconds=ends[LIGHT],
        migrated=100 * away / requests,
    )


def describe(run: Run, case: str) -> str:
    def change(column: str, digits: int) -> str:
        medians = (statistics.median(run.result.values(case, s, column)) for s in (WITHOUT, WITH))
        return " to ".join(f"{value:.{digits}f}" for value in medians)

    return (
        f"At {case}, migration takes the completion time from {change('seconds', 2)} s, and the "
        f"GPUs' idle part of it from {change('idle_part', 0)}%."
    )


def measure(run: Run) -> None:
    result, pool = run.result, mixed_pool(run, [SPEED] * 2 * SERVERS_EACH)
    requests = round(REQUESTS_PER_SECOND * run.seconds(2))
    result.method = f"""
        {describe_mixed(pool)} They form two pools of {SERVERS_EACH}, and two groups of users have
        an endpoint and a pool each. Without migration an endpoint is confined to its pool
        (`pools`). With it, the endpoint only prefers its pool (`prefer`), and `migrate_after` has
        its default.

        The groups start together, and keep up to {IN_FLIGHT} requests of {ROWS} rows in flight
        each until {requests} are done in all. A case is named for how those are divided. Each is
        run {run.repeats} times, with a new gateway for every run.

        All figures come from the models' own logs of their batches. Completion time is from the
        start of the first batch to the end of the last. Idle time is the servers' time within it
        that no batch took, and so includes what Triton spends between batches."""
    result.columns = {
        "skew": "Heavy group's part, %",
        "seconds": "Completion, s",
        "idle": "Idle, GPU-seconds",
        "idle_part": "Idle, %",
        "light_seconds": "Light group done, s",
        "migrated": "Migrated, %",
        "failed": "Failed",
    }
    result.plots = PLOTS

    pool.warm_up(MODEL)
    for case in run.cases:
        for _, subject, _ in run.rounds(AFFINITY):
            measure_once(run, pool, case, subject, requests)
        result.compare(case, "seconds", WITH, WITHOUT)
        result.compare(case, "idle", WITH, WITHOUT)
        result.check(case, "failed", WITH, NO_FAILURES)
        run.note(describe(run, case))


BENCHMARK = Benchmark("migration", "skewed load, with and without migration", measure, list(CASES))

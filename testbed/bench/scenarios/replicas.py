"""Caps, shares and failures with three replicas of the gateway and a real Valkey."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bench import tenants, traffic
from bench.pool import MIXED_ROWS, Pool, describe_mixed, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.scenarios.caps import gpus_by_statistics
from bench.tenants import Record, Tenant
from bench.traffic import Load, Outcome
from harness.gateway import ANY_PORTS, Gateway, one_pool
from harness.programs import program
from harness.valkey import Valkey, await_company, start_replicas

REPLICAS = 3
CAP = 1.0
CAPPED = Tenant("scan", MIXED_ROWS, 48, {"cap": CAP})
HEAVY = Tenant("heavy", MIXED_ROWS, 64, {"weight": 3})
LIGHT = Tenant("light", MIXED_ROWS, 64)
HEAVY_PERCENT = 75
# A second more than one gateway needs, for the replicas' reports to settle.
SETTLING = 1.0


@dataclass(frozen=True)
class Service:
    valkey: Valkey
    gateways: list[Gateway]


def lose_valkey(service: Service, seconds: float) -> None:
    time.sleep(seconds / 3)
    service.valkey.kill()
    time.sleep(seconds / 3)
    service.valkey.start()
    await_company(service.gateways)


def lose_replica(service: Service, seconds: float) -> None:
    time.sleep(seconds / 3)
    service.gateways[-1].kill()


@dataclass(frozen=True)
class Case:
    callers: Sequence[Tenant]  # One for each replica that has load.
    fault: Callable[[Service, float], None] = lambda *_: None

    @property
    def is_capped(self) -> bool:
        return CAPPED in self.callers


CASES = {
    "cap-through-one": Case([CAPPED]),
    "cap-through-all": Case([CAPPED] * REPLICAS),
    "weights-apart": Case([HEAVY, LIGHT, LIGHT]),
    "replica-killed": Case([CAPPED] * REPLICAS, lose_replica),
    "valkey-killed": Case([CAPPED] * REPLICAS, lose_valkey),
}
PLOTS = [
    Plot(
        f"Do the replicas hold a tenant to its cap of {CAP:g} GPU?",
        "stats_gpus",
        cases=[name for name, case in CASES.items() if case.is_capped],
    ),
    Plot(f"Does heavy get its {HEAVY_PERCENT}% when the tenants call different replicas?", "share"),
]


@contextmanager
def serve(run: Run, pool: Pool, callers: Sequence[Tenant]) -> Iterator[Service]:
    config = {
        **one_pool(*pool.addresses),
        "endpoints": {each.name: {**ANY_PORTS, "tenant": each.name} for each in callers},
        "tenants": {each.name: each.settings for each in callers},
    }
    with Valkey(run.lab.path("valkey")) as valkey:
        gateways = start_replicas(run.lab, valkey, REPLICAS, config)
        yield Service(valkey, gateways)
        for gateway in gateways:
            gateway.kill()


def play(run: Run, pool: Pool, service: Service, case: Case, start: float, end: float) -> Record:
    """The record has the outcomes of the replicas that stay alive."""

    def send(number: int, tenant: Tenant) -> Outcome:
        gateway = service.gateways[number]
        # Load on a dead replica would only take the CPU from the others.
        is_doomed = case.fault is lose_replica and gateway is service.gateways[-1]
        load = Load(
            tenant.model,
            str(tenant.rows),
            concurrency=tenant.in_flight,
            seconds=start + (end - start) / 3 if is_doomed else end,
            seed=number + 1,
            id_prefix=f"{tenant.name}-",
        )
        return traffic.send(gateway.endpoints[tenant.name], load, pool.addresses)

    pool.take_batches()
    began = time.monotonic()
    calls = [run.lab.background(send, *caller) for caller in enumerate(case.callers)]
    time.sleep(start)
    case.fault(service, end - start)
    outcomes = [call.result() for call in calls]
    batches = [
        {**batch, "start": batch["start"] - began, "work": batch["seconds"] * speed}
        for speed, server in zip(pool.speeds, pool.take_batches(), strict=True)
        for batch in server
    ]
    survivors = [
        x for x, gateway in zip(outcomes, service.gateways, strict=False) if gateway.running
    ]
    return Record(pool, batches, survivors)


def valkey_version() -> str:
    banner = subprocess.check_output([program("valkey-server"), "--version"], text=True)
    return banner.partition(" v=")[2].split()[0]


def measure(run: Run) -> None:
    run.result.versions["Valkey"] = valkey_version()
    result, pool = run.result, mixed_pool(run)
    pool.warm_up(CAPPED.model)
    start, seconds = tenants.warmup(run) + SETTLING, run.seconds(10)
    end = start + seconds
    result.method = f"""
        {describe_mixed(pool)} {REPLICAS} replicas of the gateway share them through Valkey. Each
        case is measured for {seconds:g} s after a warm-up of {start:g} s, {run.repeats} times.

        {CAPPED} in flight at one replica, or at each. In `weights-apart`, {HEAVY} in flight at one
        replica, and {LIGHT} at each of the others, so `heavy` is due {HEAVY_PERCENT}% of the work.

        The two other cases load every replica with the capped tenant, and send SIGKILL after a
        third of the time. The replica stays dead, and its slice lies unused until its report
        expires. Valkey comes back empty after another third. Failures count from the first request
        to the last, on the replicas that live.

        {tenants.GROUND_TRUTH} Triton's `batch_stats` are a second record. They include what the
        Python backend does around each sleep, so they lie above the logs."""
    result.columns = {
        "gpus": "GPUs by logs",
        "off": "Off by logs, %",
        "stats_gpus": "GPUs by statistics",
        "stats_off": "Off by statistics, %",
        "share": "Share of `heavy`, %",
        "share_off": "Off, points",
        "rows": "Rows/s",
        "failed": "Failed",
    }
    result.plots = PLOTS

    for _, name, case in run.rounds({name: CASES[name] for name in run.cases}):
        with serve(run, pool, case.callers) as service:
            reading = run.lab.background(gpus_by_statistics, pool, CAPPED.model, start, end)
            record = play(run, pool, service, case, start, end)
        gpus, stats_gpus = record.gpus(None, start, end), reading.result()
        values = {
            "gpus": gpus,
            "stats_gpus": stats_gpus,
            "rows": record.rows_per_second(start, end),
        }
        if case.is_capped:
            values |= {
                "off": 100 * abs(gpus / CAP - 1),
                "stats_off": 100 * abs(stats_gpus / CAP - 1),
            }
        else:
            share = record.percent(HEAVY, start, end)
            values |= {"share": share, "share_off": abs(share - HEAVY_PERCENT)}
        run.record(name, GATEWAY, *record.outcomes, **values)

    for name in run.cases:
        case = CASES[name]
        if not case.is_capped:
            result.check(name, "share_off", GATEWAY, Target("at most", 5))
        elif case.fault in (lose_replica, lose_valkey):
            result.check(
                name, "stats_gpus", GATEWAY, Target("at most", 1.1 * CAP, every_repeat=True)
            )
        else:
            for column in ("off", "stats_off"):
                result.check(name, column, GATEWAY, Target("at most", 10, every_repeat=True))
        result.check(name, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark(
    "replicas", "caps, shares and faults with 3 replicas", measure, list(CASES), 2
)

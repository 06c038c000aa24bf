"""How tenants' GPU time is divided."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bench import recipes, tenants
from bench.layouts import OWN_MODELS, THIRD, Layout
from bench.peers import Envoy, HAProxy, Nginx
from bench.pool import MIXED_SPEEDS, Pool, busy_percent, mixed_pool
from bench.result import GATEWAY, NO_FAILURES, Figure, Plot, Target
from bench.run import Benchmark, Run
from bench.tenants import CHEAP, COSTLY, FLOOD, FLOOD_SPEEDS, Groups, Record, Tenant, Visit
from harness.address import Address
from harness.gateway import Gateway

NO_TENANTS = "Tidegate without tenants"
TOLERANCE = 3  # Percentage points.
SECONDS = 3
# With a model for each tenant, a batch takes up to 200 ms, and a GPU's time must be told apart.
OWN_TOLERANCE, OWN_SECONDS = 5, 6
# An ensemble's window is learned from replies, so its shares still drift after 3 s.
ENSEMBLE_SECONDS = 8
# A returning tenant's share is looked at over spans this long: about four batches on each server.
SPAN = 0.25

LIGHT = Tenant("light", rows=16, in_flight=8)
# Each holds about twice the rows that the servers' windows take, and so always has work waiting.
STEADY = Tenant("steady", rows=16, in_flight=32)
LARGE = Tenant("large", rows=32, in_flight=16)
SMALL = Tenant("small", rows=2, in_flight=256)
# Half the flood, which halves the time that its backlog takes to drain after each run.
HEAVY = Tenant("heavy", rows=16, in_flight=64)


def equal_pool(run: Run) -> Pool:
    return mixed_pool(run, FLOOD_SPEEDS)


def ensemble_pool(run: Run) -> Pool:
    return Pool(run, FLOOD_SPEEDS, recipes.ensemble, recipes.STEP_COSTS)


@dataclass(frozen=True)
class Case:
    first: Tenant
    second: Tenant
    due: float | None = 50  # The first tenant's, in percent. The others split the rest evenly.
    pool: Callable[[Run], Pool] | Layout = equal_pool
    more: tuple[Tenant, ...] = ()
    groups: Groups = field(default_factory=dict)
    least_busy: float | None = None  # In percent.

    @property
    def tenants(self) -> tuple[Tenant, ...]:
        return (self.first, self.second, *self.more)

    @property
    def has_own_models(self) -> bool:
        return isinstance(self.pool, Layout)

    @property
    def seconds(self) -> float:
        if self.has_own_models:
            return OWN_SECONDS
        return ENSEMBLE_SECONDS if self.pool is ensemble_pool else SECONDS


def beside_group(due: float, groups: Groups, **settings: object) -> Case:
    """One tenant against the four of the group `many`. Without groups it would get a fifth."""
    second, *more = tenants.members("many", 4, COSTLY)
    return Case(CHEAP.having(**settings), second, due, OWN_MODELS, tuple(more), groups)


CASES = {
    "flood": Case(LIGHT, FLOOD),
    "sizes": Case(SMALL, LARGE),
    "sizes-3:1": Case(SMALL.having(weight=3), LARGE, 75),
    "sizes-1:3": Case(SMALL, LARGE.having(weight=3), 25),
    # Alike tenants would get half each by symmetry alone, so in these two the sizes differ too.
    "ensemble": Case(
        replace(SMALL, model="chain"), replace(LARGE, model="chain"), pool=ensemble_pool
    ),
    "ensemble-and-step": Case(
        replace(STEADY, model="chain"), replace(LARGE, model="first"), pool=ensemble_pool
    ),
    "guarantee": Case(STEADY.having(guarantee=1.2), HEAVY.having(weight=100), None),
    "opportunistic": Case(STEADY, FLOOD.having(opportunistic=True), 100),
    "returning": Case(STEADY, HEAVY),
    "own-models": Case(COSTLY, CHEAP, 50, OWN_MODELS, least_busy=88),
    "weights-3:1": Case(COSTLY.having(weight=3), CHEAP, 75, OWN_MODELS),
    "weights-1:3": Case(COSTLY, CHEAP.having(weight=3), 25, OWN_MODELS),
    "groups": beside_group(50, {"many": {}}),
    "groups-3:1": beside_group(75, {"one": {"weight": 3}, "many": {}}, group="one"),
    "three-models": Case(
        COSTLY,
        CHEAP,
        100 / 3,
        replace(OWN_MODELS, models=(*OWN_MODELS.models, THIRD)),
        more=(Tenant("c", rows=8, in_flight=48, model=THIRD.name),),
    ),
    # These two pools do more, so it takes more callers to keep a backlog.
    "speeds": Case(
        replace(COSTLY, in_flight=96),
        replace(CHEAP, in_flight=48),
        pool=replace(OWN_MODELS, speeds=MIXED_SPEEDS),
    ),
    "two-gpus": Case(
        replace(COSTLY, in_flight=96),
        replace(CHEAP, in_flight=32),
        pool=replace(OWN_MODELS, gpus=2),
    ),
}
PLOTS = [
    Plot("Does a light tenant get its half beside a flood?", "share", cases=["flood"]),
    Plot("What does that cost in throughput?", "rows", cases=["flood"]),
    Plot("What does the first tenant get in each case?", "share", subjects=[GATEWAY]),
]


def figures(
    case: Case, record: Record, entry: Gateway | Address, start: float, end: float
) -> dict[str, float]:
    values = {
        "share": record.percent(case.first, start, end),
        "time_share": record.percent(case.first, start, end, of="seconds"),
        "gpus": record.gpus(case.first, start, end),
        "busy": busy_percent(record.batches, record.pool.gpus, start, end),
        "rows": record.rows_per_second(start, end),
    }
    if case.due is not None:
        others = len(case.tenants) - 1
        dues = [case.due, *[(100 - case.due) / others] * others]
        shares = [record.percent(tenant, start, end) for tenant in case.tenants]
        values["off"] = max(abs(share - due) for share, due in zip(shares, dues, strict=True))
    if isinstance(entry, Gateway):
        values["accounted_first"] = record.accounted(entry, case.first)
        values["accounted_second"] = record.accounted(entry, case.second)
    return values


def contend(run: Run, pool: Pool, name: str, subject: str, entry: Gateway | Address) -> None:
    case = CASES[name]
    start = tenants.warmup(run, case.has_own_models)
    end = start + run.seconds(case.seconds)
    record = tenants.play(run, pool, entry, [Visit(tenant, 0, end) for tenant in case.tenants])
    run.record(name, subject, *record.outcomes, **figures(case, record, entry, start, end))


def measure_steady(run: Run, pool: Pool, name: str) -> None:
    case = CASES[name]
    for _ in range(run.repeats):
        with tenants.front(run, pool, case.tenants, case.groups) as gateway:
            contend(run, pool, name, GATEWAY, gateway)
    if isinstance(guarantee := case.first.settings.get("guarantee"), float):
        target = Target("at least", 0.95 * guarantee, every_repeat=True)
        run.result.check(name, "gpus", GATEWAY, target)


def measure_flood(run: Run, pool: Pool, name: str) -> None:
    case = CASES[name]
    kinds = [Nginx, HAProxy, *([Envoy] if run.has_envoy() else [])]
    started = [run.peer(kind(run.lab.path("peer"), pool.addresses)) for kind in kinds]
    peers = {peer.name: peer for peer in started}
    for _, subject, peer in run.rounds({GATEWAY: None, NO_TENANTS: None, **peers}):
        if peer:
            contend(run, pool, name, subject, peer.address)
            continue
        known = [case.first, case.second] if subject == GATEWAY else []
        with tenants.front(run, pool, known) as gateway:
            contend(run, pool, name, subject, gateway if known else gateway.address)
    for peer in peers.values():
        peer.kill()
    run.result.compare(name, "rows", GATEWAY, NO_TENANTS, Target("at least", 0.95))


def measure_return(run: Run, pool: Pool, name: str) -> None:
    case, leaves = CASES[name], tenants.warmup(run)
    returns = 2.5 * leaves
    settled = returns + 1
    end = settled + run.seconds(SECONDS)
    run.note(
        f"{name}: `{case.first.name}` stops at {leaves:g} s and is started again at {returns:g} s. "
        f"It has its share back at the end of the first {SPAN:g} s in which it gets at least "
        f"{50 - TOLERANCE}%, so no figure can be lower than that. Its share is measured from 1 s "
        "after its return."
    )
    visits = [
        Visit(case.first, 0, leaves),
        Visit(case.first, returns, end),
        Visit(case.second, 0, end),
    ]
    delays = []
    for _ in range(run.repeats):
        with tenants.front(run, pool, [case.first, case.second]) as gateway:
            record = tenants.play(run, pool, gateway, visits)
            values = figures(case, record, gateway, settled, end)
        run.record(name, GATEWAY, *record.outcomes, **values)
        at = returns + SPAN
        while at < end and record.percent(case.first, at - SPAN, at) < 50 - TOLERANCE:
            at += 0.01
        delays.append(at - returns)
    target = Target("at most", 1, every_repeat=True)
    run.result.figures.append(Figure(name, "Seconds until its share is back", delays, target))


def measure(run: Run) -> None:
    result = run.result
    result.method = f"""
        Where tenants share a model, two servers batch up to 64 rows dynamically, and a batch takes
        1 + rows ms. The ensemble `chain` has two steps that alternate on each server's device: a
        batch of up to 32 rows takes 6 + rows / 4 ms in `first`, and twice that in the other. From
        `own-models` on, tenants bring their own models, on the pools listed below the tables.

        Tenants keep requests in flight, as listed there too. Shares are the first one's, over
        {run.seconds(SECONDS):g} s ({run.seconds(ENSEMBLE_SECONDS):g} s with the ensemble) after a
        warm-up of {tenants.warmup(run):g} s, and with their own models over
        {run.seconds(OWN_SECONDS):g} s after {tenants.warmup(run, shared=True):g} s. "Points off" is
        for the tenant that is farthest from its due. Shares are judged on work, which is GPU time
        multiplied by the server's speed. Plain GPU time is beside it, and differs only in `speeds`.

        Sizes of 16:1 are 32 and 2 rows, because with 16 and 1 Triton's Python backend would
        take much of the time on two cores. "GPUs busy" shows that the sleep dominates. The peers
        send each request to the server with the fewest in flight, as set in
        testbed/bench/templates.

        {tenants.GROUND_TRUTH} {tenants.ACCOUNTED}"""
    result.columns = {
        "share": "Share of work, %",
        "time_share": "Of GPU time, %",
        "off": "Points off",
        "gpus": "Its GPUs",
        "busy": "GPUs busy, %",
        "rows": "Rows/s",
        "accounted_first": "Accounted, first",
        "accounted_second": "Accounted, second",
        "failed": "Failed",
    }
    result.plots = PLOTS

    pools: dict[Callable[[Run], Pool] | Layout, Pool] = {}
    special = {"flood": measure_flood, "returning": measure_return}
    for name in run.cases:
        case = CASES[name]
        where = f" There are {case.pool}." if case.has_own_models else ""
        run.note(f"{name}: {tenants.describe(case.tenants, case.groups)}.{where}")
        if case.pool not in pools:
            start = case.pool.start if isinstance(case.pool, Layout) else case.pool
            pools[case.pool] = start(run)
        special.get(name, measure_steady)(run, pools[case.pool], name)
        if case.due is not None:
            off = result.values(name, GATEWAY, "off")
            most = OWN_TOLERANCE if case.has_own_models else TOLERANCE
            target = Target("at most", most, every_repeat=True)
            result.figures.append(Figure(name, f"Points off a due of {case.due:.0f}%", off, target))
        if case.least_busy is not None:
            result.check(name, "busy", GATEWAY, Target("at least", case.least_busy, True))
        result.check(name, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark("shares", "tenants' shares of GPU time", measure, list(CASES), 1)

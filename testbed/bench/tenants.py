"""Several tenants' load at once, and the GPU time that each got by the servers' own logs."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from bench import traffic
from bench.pool import Batch, Pool, part_between
from bench.run import Run
from bench.traffic import Load, Outcome
from harness.address import Address
from harness.gateway import ANY_PORTS, Gateway, toml_value

# Work is a batch's seconds times its server's speed.
Measure = Literal["seconds", "work"]
Groups = Mapping[str, Mapping[str, object]]  # Their tables in the gateway's configuration.

FLOOD_SPEEDS = (2.0, 2.0)
# The gateway reads the servers' statistics every 200 ms, so its accounts may trail the replies.
ACCOUNTING_LAG = 0.3

GROUND_TRUTH = """GPU time comes from the models' own logs. A batch's duration is split among
    its requests by rows, and a request's id names its tenant. A batch on an edge of the measured
    time counts in proportion. Each tenant calls an endpoint of its own over gRPC, and each run has
    a new gateway, which is told nothing about the servers but their addresses, and their
    `gpus` where they have several."""
ACCOUNTED = """"Accounted" is the gateway's `tidegate_tenant_gpu_seconds_total` over the logs'
    figure, for the whole run. No target rests on it."""


@dataclass(frozen=True)
class Tenant:
    """A closed loop of requests, and the tenant's table in the gateway's configuration."""

    name: str
    rows: int | str
    in_flight: int
    settings: Mapping[str, object] = field(default_factory=dict)
    model: str = "sleeper"

    def having(self, **settings: object) -> "Tenant":
        return replace(self, settings={**self.settings, **settings})

    def __str__(self) -> str:
        table = _shown(self.settings)
        model = "" if self.model == "sleeper" else f" for `{self.model}`"
        return f"`{self.name}`{table} keeps {self.in_flight} requests of {self.rows} rows{model}"


FLOOD = Tenant("flood", rows=16, in_flight=128)
# For `layouts.OWN_MODELS`. A request of the first costs five times as much.
COSTLY = Tenant("a", rows=16, in_flight=64, model="costly")
CHEAP = Tenant("b", rows=16, in_flight=16, model="cheap")


def members(group: str, count: int, like: Tenant) -> tuple[Tenant, ...]:
    """Tenants of a group, who together send what `like` does."""
    each = replace(like, in_flight=like.in_flight // count).having(group=group)
    return tuple(replace(each, name=f"{like.name}{number + 1}") for number in range(count))


@dataclass(frozen=True)
class Visit:
    """A tenant sends from `start` to `end`, in seconds from the beginning of the run."""

    tenant: Tenant
    start: float
    end: float


@dataclass(frozen=True)
class Record:
    """What one run left in the servers' logs. Times are seconds from its beginning."""

    pool: Pool
    batches: list[Batch]
    outcomes: list[Outcome]  # One for each visit.

    def gpu_seconds(self, tenant: Tenant | None, start: float = 0, end: float = math.inf) -> float:
        """`None` stands for everyone."""
        return self._total("seconds", tenant, start, end)

    def _total(self, measure: Measure, tenant: Tenant | None, start: float, end: float) -> float:
        prefix = _id_prefix(tenant) if tenant else ""
        return float(
            sum(
                batch[measure] * part_between(batch, start, end) * rows / sum(batch["rows"])
                for batch in self.batches
                for request, rows in zip(batch["ids"], batch["rows"], strict=True)
                if request.startswith(prefix)
            )
        )

    def gpus(self, tenant: Tenant | None, start: float, end: float) -> float:
        return self.gpu_seconds(tenant, start, end) / (end - start)

    def percent(self, tenant: Tenant, start: float, end: float, of: Measure = "work") -> float:
        everyone = self._total(of, None, start, end)
        return 100 * self._total(of, tenant, start, end) / everyone if everyone else 0

    def rows_per_second(self, start: float, end: float) -> float:
        return self.pool.rows(self.batches, start, end) / (end - start)

    def accounted(self, gateway: Gateway, tenant: Tenant) -> float:
        seconds = gateway.metric("tidegate_tenant_gpu_seconds_total", tenant=tenant.name)
        return seconds / self.gpu_seconds(tenant)


def warmup(run: Run, shared: bool = False) -> float:
    """Covers loadgen's start, the backlog's growth and a new gateway's learning.

    On GPUs that are `shared` by models, batches are longer and their costs harder to tell apart.
    """
    return 0.3 if run.quick else 2.0 if shared else 1.0


def describe(tenants: Sequence[Tenant], groups: Groups) -> str:
    listed = [f"there is a group `{name}`{_shown(table)}" for name, table in groups.items()]
    return "; ".join([*map(str, tenants), *listed])


@contextmanager
def front(
    run: Run, pool: Pool, tenants: Sequence[Tenant], groups: Groups | None = None
) -> Iterator[Gateway]:
    """A new gateway with an endpoint for each tenant, or with no tenants at all."""
    for model in {each.model for each in tenants}:
        pool.warm_up(model)
    tables: dict[str, object] = {
        "endpoints": {each.name: {**ANY_PORTS, "tenant": each.name} for each in tenants},
        "tenants": {each.name: each.settings for each in tenants},
    }
    if groups:
        tables["groups"] = groups
    gateway = run.lab.gateway({**pool.config(), **(tables if tenants else {})})
    yield gateway
    gateway.kill()


def play(run: Run, pool: Pool, entry: Gateway | Address, visits: Sequence[Visit]) -> Record:
    """Tenants call their own endpoints of a gateway, or else all the same address."""

    def send(visit: Visit) -> Outcome:
        tenant = visit.tenant
        target = entry if isinstance(entry, Address) else entry.endpoints[tenant.name]
        # No warm-up in loadgen, which would leave the failures in it uncounted.
        load = Load(
            tenant.model,
            str(tenant.rows),
            concurrency=tenant.in_flight,
            seconds=visit.end - visit.start,
            id_prefix=_id_prefix(tenant),
        )
        time.sleep(max(0, began + visit.start - time.monotonic()))
        return traffic.send(target, load, pool.addresses)

    pool.take_batches()
    began = time.monotonic()  # The models' clock too.
    calls = [run.lab.background(send, visit) for visit in visits]
    outcomes = [call.result() for call in calls]
    if isinstance(entry, Gateway):
        time.sleep(ACCOUNTING_LAG)

    batches = [
        {**batch, "start": batch["start"] - began, "work": batch["seconds"] * speed}
        for speed, server in zip(pool.speeds, pool.take_batches(), strict=True)
        for batch in server
    ]
    prefixes = tuple(_id_prefix(visit.tenant) for visit in visits)
    for batch in batches:
        if not all(request.startswith(prefixes) for request in batch["ids"]):
            raise RuntimeError(f"a request's id names no tenant: {batch}")
    return Record(pool, batches, outcomes)


def _shown(table: Mapping[str, object]) -> str:
    settings = ", ".join(f"{key} = {toml_value(value)}" for key, value in table.items())
    return f" (`{settings}`)" if settings else ""


def _id_prefix(tenant: Tenant) -> str:
    return f"{tenant.name}-"

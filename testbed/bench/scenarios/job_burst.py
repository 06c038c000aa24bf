"""How many jobs get through a burst, when each dies at its first missed deadline."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench import traffic
from bench.peers import Envoy
from bench.pool import Batch, Pool
from bench.recipes import sleeper
from bench.result import GATEWAY, Plot, Target
from bench.run import Benchmark, Proxy, Run
from harness.jobs import Fate, Job, Jobs, Opening, burst

REQUEST_MS, DEADLINE, ARRIVALS, HOLD = 25, 2.0, 2.0, "500ms"
# In connections. Within a deadline the server answers a third of the newcomers.
NEWCOMERS, VETERANS = 240, 20
REQUESTS, VETERAN_REQUESTS = 4, 14
HEAD_START = 1.5
# Jobs that are left after this many times their work's time are stopped, and have not finished.
PATIENCE = 2
PLOTS = [
    Plot("How many jobs of a burst finish?", "finished"),
    Plot("And how many of those that were running before it?", "survived"),
]


@dataclass(frozen=True)
class Case:
    holds: bool  # Otherwise nothing is configured, and longer jobs are already running.
    connections: int = 1
    opening: Opening = "together"
    requests: int = REQUESTS  # On each connection of a newcomer.

    def __str__(self) -> str:
        setting = f'`hold_jobs_above = "{HOLD}"`' if self.holds else "nothing configured"
        several = f"{self.connections} connections {self.opening}"
        opened = "one connection" if self.connections == 1 else several
        return f"{setting}; a newcomer opens {opened}, with {self.requests} requests a connection"


CASES = {
    "held": Case(holds=True),
    "held-together": Case(holds=True, connections=4, requests=3),
    "held-serially": Case(holds=True, connections=4, opening="serially", requests=3),
    "running": Case(holds=False),
    "running-together": Case(holds=False, connections=4),
}


def jobs_of(run: Run, case: Case) -> tuple[list[Job], list[Job]]:
    """The veterans and the newcomers."""
    # A quick run is as overloaded, for a shorter time.
    scale = 0.2 if run.quick else 1
    job = Job(
        "new",
        requests=case.requests,
        deadline=DEADLINE * scale,
        start=0 if case.holds else HEAD_START * scale,
        connections=case.connections,
        opening=case.opening,
    )
    veteran = replace(job, name="old", requests=VETERAN_REQUESTS, start=0)
    veterans = 0 if case.holds else round(VETERANS * scale / case.connections)
    newcomers = round(NEWCOMERS * scale / case.connections)
    return burst(veteran, veterans, 0), burst(job, newcomers, ARRIVALS * scale)


def confirm(fates: Sequence[Fate], batches: Sequence[Batch]) -> None:
    """Every reply must have had its batch on the GPU."""
    ran = Counter(request.partition("-")[0] for batch in batches for request in batch["ids"])
    for fate in fates:
        if fate.replies > ran[fate.job.name]:
            raise RuntimeError(f"the log has only {ran[fate.job.name]} requests of {fate}")


def percent_finished(fates: Sequence[Fate]) -> float:
    return 100 * sum(fate.finished for fate in fates) / len(fates)


def play(run: Run, pool: Pool, name: str, subject: str, proxy: Proxy) -> None:
    veterans, newcomers = jobs_of(run, CASES[name])
    everyone = [*veterans, *newcomers]
    requests = sum(job.requests * job.connections for job in everyone)
    pool.take_batches()
    with Jobs(proxy.address, everyone) as jobs:
        fates = jobs.wait(HEAD_START + PATIENCE * requests * REQUEST_MS / 1000)
    traffic.await_idle(pool.addresses, "sleeper", quiet=0.2)
    (batches,) = pool.take_batches()
    confirm(fates, batches)

    old, new = fates[: len(veterans)], fates[len(veterans) :]
    arrivals = [fate.began for fate in new if fate.began is not None]
    values = {"finished": percent_finished(new), "arrivals": max(arrivals) - min(arrivals)}
    values["seconds"] = max(fate.ended or 0 for fate in new) - min(arrivals)
    if old:
        if any(fate.finished and (fate.ended or 0) < max(arrivals) for fate in old):
            raise RuntimeError("a job that should have met the whole burst finished before it")
        values["survived"] = percent_finished(old)
    elif any(fate.finished for fate in new):
        # Only finished jobs' work counts, or a proxy would gain by letting jobs die.
        useful = sum(fate.replies for fate in new if fate.finished)
        work = useful * statistics.mean(batch["seconds"] for batch in batches)
        values["stretch"] = values["seconds"] / work
    causes = dict(Counter(fate.failure.partition(":")[0] for fate in fates if fate.failure))
    run.record_values(name, subject, {"deaths": causes}, **values)


def measure_case(run: Run, pool: Pool, name: str) -> None:
    case, result = CASES[name], run.result
    run.note(f"{name}: {case}.")
    tables = {"scheduling": {"hold_jobs_above": HOLD}} if case.holds else {}
    subjects = [GATEWAY, *([Envoy.name] if run.has_envoy() else [])]
    for _, subject, _ in run.rounds(dict.fromkeys(subjects)):
        proxy: Proxy = (
            run.lab.gateway({**pool.config(), **tables})
            if subject == GATEWAY
            else run.peer(Envoy(run.lab.path("peer"), pool.addresses, full_scan=False))
        )
        play(run, pool, name, subject, proxy)
        proxy.kill()
    if not case.holds:
        result.check(name, "survived", GATEWAY, Target("at least", 100, every_repeat=True))
        return
    result.check(name, "finished", GATEWAY, Target("at least", 98, every_repeat=True))
    if result.values(name, GATEWAY, "stretch"):
        result.check(name, "stretch", GATEWAY, Target("at most", 1.2, every_repeat=True))


def measure(run: Run) -> None:
    result = run.result
    result.method = f"""
        One server takes {REQUEST_MS} ms for each request, and does not batch. Jobs with
        {NEWCOMERS} connections in all arrive evenly within {ARRIVALS:g} s. A job calls
        `ModelConfig` on each of its connections, with no deadline. It then makes a few
        requests on each, one at a time and with a deadline of {DEADLINE:g} s, and dies at its first
        failure. In the `running` cases, jobs with {VETERANS} connections in all, and
        {VETERAN_REQUESTS} requests for each, have begun {HEAD_START:g} s earlier.

        The burst lasts from its first arrival until its last job has ended. Its work is the time
        that the requests of the jobs that finished need by the model's log, which must also confirm
        every reply. Each run has a new proxy. Envoy passes every call on at once."""
    result.columns = {
        "finished": "Newcomers finished, %",
        "survived": "Earlier jobs finished, %",
        "arrivals": "Arrived within, s",
        "seconds": "Burst lasted, s",
        "stretch": "That over its work",
    }
    result.plots = PLOTS

    pool = Pool(run, [1], sleeper(fixed_ms=REQUEST_MS, max_batch_size=1))
    pool.warm_up("sleeper")
    for name in run.cases:
        measure_case(run, pool, name)


BENCHMARK = Benchmark("job-burst", "jobs that finish under overload", measure, list(CASES), 1)

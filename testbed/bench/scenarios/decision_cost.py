"""The time that the scheduler takes to decide, as its queue grows."""

from bench import command
from bench.result import Plot, Target
from bench.run import Benchmark, Run

CASE = "200 servers, 50 models, 1 tenant"
HUGE = ", huge pages"
LONG, LONGEST = "100000 waiting", "1000000 waiting"
PLOTS = [
    Plot("Does a longer queue make a decision dearer?", "us", cases=[CASE, CASE + HUGE]),
    Plot("What do more servers, models and tenants cost?", "us", subjects=[LONG]),
]


def measure(run: Run) -> None:
    result = run.result
    result.servers = "simulated, each holding every model"
    result.method = f"""
        The scheduler is timed alone, on one thread and without a network, {run.repeats} times for
        each size. A decision is one arrival, one finish and the dispatch that follows. As many
        decisions as are timed go before them, as a warm-up.

        With nothing waiting, every server has room but runs other models. With 1,000 waiting, the
        lines are short, so the full servers are compared as well. With a long queue, the time goes
        to waiting for memory. Huge pages shorten that, but are off by default, because idle
        connections take more memory in them."""
    result.columns = {"waiting": "Requests waiting", "us": "µs per decision"}
    result.plots = PLOTS

    for _, suffix, env in run.rounds({"": {}, HUGE: {"MIMALLOC_ALLOW_THP": "1"}}):
        for line in command.read(run, "decision-cost", "--repeats", 1, env=env):
            result.record(line.case + suffix, line.subject, None, **line.values)
    result.check(CASE, "us", LONG, Target("at most", 5))
    result.check(CASE + HUGE, "us", LONG, Target("at most", 5))
    result.compare(CASE, "us", LONGEST, LONG, Target("at most", 1.2))


BENCHMARK = Benchmark("decision-cost", "the scheduler's time for one decision", measure)

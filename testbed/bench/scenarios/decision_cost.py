"""The time that the scheduler takes to decide, as its pool and its queue grow."""

from bench import command
from bench.result import Plot, Target
from bench.run import Benchmark, Run

CURVE = [f"{servers} servers, 50 models, 1 tenant" for servers in (3, 30, 200, 1000)]
PLOTS = [
    Plot("Do more servers or a longer queue make a decision dearer?", "us", cases=CURVE),
    Plot("What do more models and tenants cost?", "us", subjects=["100000 waiting"]),
]


def measure(run: Run) -> None:
    result = run.result
    result.servers = "simulated, each holding every model"
    result.method = f"""
        The scheduler is timed alone, on one thread and without a network, {run.repeats} times for
        each size. A decision is one arrival, one finish and the dispatch that follows, with its
        part of the periodic work. As many decisions as are timed go before them, as a warm-up.

        With nothing waiting, half of the servers are idle. Otherwise all are full."""
    result.columns = {"waiting": "Requests waiting", "us": "µs per decision"}
    result.plots = PLOTS

    lines = command.read(run, "decision-cost", "--repeats", run.repeats)
    for line in lines:
        result.record(line.case, line.subject, None, **line.values)
    for case, subject in result.measured():
        result.check(case, "us", subject, Target("at most", 25))


BENCHMARK = Benchmark("decision-cost", "the scheduler's time for one decision", measure)

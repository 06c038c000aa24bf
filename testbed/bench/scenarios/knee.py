"""How many jobs one GPU carries before they slow down, in measurement and in theory."""

import statistics

from bench import emulated, queueing
from bench.drivers import LOADGEN
from bench.emulated import PARTICLENET
from bench.result import Figure, Plot
from bench.run import Benchmark, Run
from bench.traffic import Outcome
from harness.gateway import one_pool

GPUS = ("T4", "V100")
THREADS, COMPUTE, ROWS = 4, 1.0, 4
# Longer than any thread's first turn at computing.
WARMUP = 1.5 * COMPUTE
# The jobs at each level, as parts of the number that theory says saturates the GPU.
LEVELS = (0.3, 0.7, 0.9, 1.0, 1.1, 1.25, 1.6)
QUICK_LEVELS = (0.7, 1.25)
# The same part of the unloaded event rate as in `loadgen run --search jobs`.
KNEE = 0.95
PLOTS = [
    Plot("How many jobs does a GPU carry before each slows down?", "job_events", x="jobs"),
    Plot("What do more jobs add?", "events", x="jobs"),
    Plot("How long does a call take?", "latency", x="jobs", log_y=True),
]


class Sweep:
    """One GPU behind a gateway of its own."""

    def __init__(self, run: Run, gpu: str) -> None:
        self._run, self._gpu = run, gpu
        self._measured, self._predicted = f"{gpu}, measured", f"{gpu}, theory"
        self._server = emulated.start(run, gpu, [PARTICLENET])
        self._gateway = run.lab.gateway(one_pool(self._server.address))
        profile = emulated.profile(self._server, PARTICLENET)
        self._theory = queueing.ClosedNetwork(profile, ROWS, COMPUTE)
        self._bound = self._theory.saturating_threads() / THREADS
        self.levels = [round(n * self._bound) for n in (QUICK_LEVELS if run.quick else LEVELS)]

    def play(self, jobs: int, seconds: float) -> Outcome:
        shapes = (f"{name} = {dims}" for name, dims in emulated.SHAPES[PARTICLENET].items())
        scenario = f"""
            url = "{self._gateway.address.grpc}"
            protocol = "grpc"
            warmup = "{round(WARMUP * 1000)}ms"
            duration = "{round(seconds * 1000)}ms"

            [[workload]]
            model = "{PARTICLENET}"
            shapes = {{ {", ".join(shapes)} }}
            batch = {ROWS}
            jobs = {jobs}
            threads = {THREADS}
            compute = "{round(COMPUTE * 1000)}ms"
            client = "cmssw"
        """
        return LOADGEN.play(self._run, self._server.address, PARTICLENET, scenario).outcome

    def record(self, jobs: int, outcome: Outcome) -> None:
        def values(events: float, latency: float) -> dict[str, float]:
            return {"jobs": jobs, "events": events, "job_events": events / jobs, "latency": latency}

        case, threads = self._case(jobs), jobs * THREADS
        measured = values(outcome.report["events_per_second"], outcome.latency_ms("mean"))
        self._run.record(case, self._measured, outcome, **measured)
        rate = self._theory.throughput(threads)
        predicted = values(rate, 1000 * (threads / rate - COMPUTE))
        self._run.result.record(case, self._predicted, None, **predicted)

    def judge(self) -> None:
        run, gpu, enough = self._run, self._gpu, KNEE * THREADS * self._theory.unloaded()
        every = range(self.levels[0], self.levels[-1] + 1)
        curve = [self._theory.throughput(jobs * THREADS) / jobs for jobs in every]
        predicted = queueing.crossing(every, curve, enough)
        found = [queueing.crossing(self.levels, ys, enough) for ys in self._repeats("job_events")]
        knees = [knee for knee in found if knee is not None]

        run.result.check_failures(gpu, [self._case(jobs) for jobs in self.levels], [self._measured])
        if predicted is None or len(knees) < len(found):
            run.note(f"{gpu}: the knee was not always within the levels that were tried.")
            return
        run.result.figures += [
            Figure(gpu, "Knee, jobs: measured", knees, None),
            Figure(gpu, "Knee, jobs: theory", [predicted], None),
            Figure(gpu, "Knee: measured / theory", [knee / predicted for knee in knees], None),
        ]
        run.note(
            f"One {gpu} carried {statistics.median(knees):.0f} jobs, where theory predicts "
            f"{predicted:.0f}. The simple bound is {self._bound:.0f}."
        )

    def _case(self, jobs: int) -> str:
        return f"{jobs} jobs"

    def _repeats(self, column: str) -> list[tuple[float, ...]]:
        """For each repeat, the value at each level."""
        values = self._run.result.values
        levels = [values(self._case(jobs), self._measured, column) for jobs in self.levels]
        return list(zip(*levels, strict=True))


def measure(run: Run) -> None:
    result, seconds = run.result, run.seconds(4)
    result.servers = "emulated"
    result.method = f"""
        CMS jobs call `{PARTICLENET}` on one GPU through the gateway. A job has its own connection
        and {THREADS} threads. For each event a thread computes for {COMPUTE:g} s, give or take a
        fifth, and then waits for a request of {ROWS} jets. Each number of jobs is measured for
        {seconds:g} s after a warm-up of {WARMUP:g} s, {run.repeats} times. Each GPU has its own
        gateway, and they are measured at the same time. {emulated.PROFILES}

        The knee is where a job does {KNEE:.0%} of the events that it would do if it never queued,
        interpolated between the levels. The theory is a closed network of the threads and one
        server (the machine-repairman model), whose rate is that of batches of half the requests
        present. It knows the GPU's two timings and nothing that was measured. The simple bound is
        the GPU's peak rate over one unloaded job's: a rule of thumb for when the GPU is full.

        The CMS collaboration found 148 such jobs on a real T4 (arXiv:2402.15366). That is no test
        of these figures, because the jets per event are not published, and were assumed from it."""
    result.columns = {
        "jobs": "Jobs per GPU",
        "job_events": "Events/s per job",
        "events": "Events/s",
        "latency": "Mean latency, ms",
        "failed": "Failed",
    }
    result.plots = PLOTS

    sweeps = [Sweep(run, gpu) for gpu in run.cases]
    for _ in range(run.repeats):
        for level in zip(*(sweep.levels for sweep in sweeps), strict=True):
            pairs = list(zip(sweeps, level, strict=True))
            calls = [run.lab.background(sweep.play, jobs, seconds) for sweep, jobs in pairs]
            for (sweep, jobs), call in zip(pairs, calls, strict=True):
                sweep.record(jobs, call.result())
    for sweep in sweeps:
        sweep.judge()


BENCHMARK = Benchmark("knee", "event rate against jobs per GPU, beside theory", measure, GPUS, 2)

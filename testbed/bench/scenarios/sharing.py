"""When two tenants gain by sharing a GPU. It runs the files in examples/sharing."""

import re
import statistics
import tomllib

from bench import hops
from bench.drivers import LOADGEN
from bench.pool import Pool
from bench.recipes import sleeper
from bench.result import Figure, Plot, Target
from bench.run import Benchmark, Run
from harness.components import ROOT
from harness.gateway import ANY_PORTS

EXAMPLE = ROOT / "examples/sharing"
IN_TURN, HALVES, FREE = "One after the other", "Half a GPU each", "Together, no shares"
FILES = {IN_TURN: "alone.toml", HALVES: "halves.toml", FREE: "together.toml"}
CAPPED = "Alone, with half a GPU"

REQUEST_MS, SECONDS = 20, 1.8
CASES = {f"idle-{ms}ms": ms for ms in (0, 10, 20, 50, 100)}
# A smaller gain than this is called none.
WORTHWHILE = 1.1
PLOTS = [
    Plot("When does sharing a GPU pay?", "gain", x="idle", subjects=[HALVES, FREE]),
    Plot("How soon is both tenants' work done?", "seconds", x="idle", subjects=list(FILES)),
    Plot("How busy is the GPU?", "busy", x="idle", subjects=list(FILES)),
]
# Completion times are given for this many requests of each tenant.
WORK = 1000


class Study:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._first = tomllib.loads((EXAMPLE / FILES[HALVES]).read_text())["workload"][0]
        self._model = self._first["model"]
        self._pool = Pool(run, [1], sleeper(name=self._model, fixed_ms=REQUEST_MS))
        self._pool.warm_up(self._model)
        (self._server,) = self._pool.addresses
        flags = [f"--{service}={port}" for service, port in ANY_PORTS.items()]
        config = (EXAMPLE / "tidegate.toml").read_bytes()
        self._gateway = run.lab.gateway(config, [*flags, f"--backend={self._server.grpc}"])

    def play(self, case: str, subject: str, file: str, *flags: str) -> None:
        run, idle_ms, model = self._run, CASES[case], self._model
        text = (EXAMPLE / file).read_text()
        scenario, tenants = re.subn(r"(?m)^compute = .*", f'compute = "{idle_ms}ms"', text)
        # A count, since a fixed time would hold too few requests to be precise.
        count = tenants * round(1000 * run.seconds(SECONDS) / (REQUEST_MS + idle_ms))
        given = [f"--url={self._gateway.address.grpc}", f"--request-count={count}", *flags]
        before = self._pool.batch_seconds(model)
        outcome = LOADGEN.play(run, self._server, model, scenario, *given).outcome
        gpu_seconds_each = (self._pool.batch_seconds(model) - before) / outcome.served
        rate = outcome.report["requests_per_second"]
        run.record(
            case,
            subject,
            outcome,
            idle=idle_ms,
            rate=rate,
            seconds=2 * WORK / rate,
            busy=100 * rate * gpu_seconds_each,
            latency=outcome.latency_ms("mean"),
        )

    def play_capped(self, case: str) -> None:
        """The warm-up spends what the tenant had saved up."""
        (header,) = self._first["headers"]
        self.play(case, CAPPED, FILES[IN_TURN], f"--header={header}", "--warmup=500ms")


def judge(run: Run, case: str) -> None:
    result = run.result
    rates = {subject: result.values(case, subject, "rate") for subject in FILES}
    for sample in result.samples:
        if sample.case == case and sample.subject in (HALVES, FREE):
            sample.values["gain"] = sample.values["rate"] / rates[IN_TURN][sample.repeat]
    costs = [100 * (1 - a / b) for a, b in zip(rates[HALVES], rates[FREE], strict=True)]
    result.figures.append(Figure(case, "Cost of enforcing shares, %", costs, Target("at most", 5)))


def conclude(run: Run) -> None:
    gains = {
        CASES[case]: statistics.median(run.result.values(case, HALVES, "gain"))
        for case in run.cases
    }
    for pays, verdict in ((True, "Sharing pays"), (False, "Sharing gains little or nothing")):
        found = [f"{ms} ms ({x:.2f} times)" for ms, x in gains.items() if (x >= WORTHWHILE) == pays]
        if found:
            run.note(f"{verdict} with an idle time of {', '.join(found)}.")


def measure(run: Run) -> None:
    result, study = run.result, Study(run)
    result.method = f"""
        This runs the gateway's configuration and the scenarios of
        [examples/sharing](../examples/sharing/README.md), which works on any server, and changes
        only their address, idle time and length. Here one server takes {REQUEST_MS} ms a request.
        Each of two alike tenants sends a request, waits for the reply, and then idles for the
        case's time, give or take a fifth. A run has the requests that one alone would send in
        about {run.seconds(SECONDS):g} s for each tenant, and is made {run.repeats} times.

        "{IN_TURN}" is one tenant with the whole GPU, whose time counts twice. With "{HALVES}" both
        run at once, each with a guarantee and a cap of 0.5. The gain is how many times sooner the
        same work is then done. It cannot exceed 2, nor fill more than the time that one tenant
        leaves the GPU idle, which with no idle time is only its round trip. Under {WORTHWHILE:g}
        counts as none.

        The cost of enforcing shares is the throughput lost against "{FREE}", where both call as
        one tenant without limits. "{CAPPED}" is one run that shows whether the cap is in
        force, since a cap holds even while the other half is unused. Busy time is by Triton's
        statistics."""
    result.columns = {
        "idle": "Idle time, ms",
        "rate": "Requests/s",
        "seconds": f"Seconds for {WORK:,} each",
        "gain": "Gain",
        "busy": "GPU busy, %",
        "latency": "Mean latency, ms",
        "failed": "Failed",
    }
    result.plots = PLOTS

    for case in run.cases:
        for _, subject, file in run.rounds(FILES):
            study.play(case, subject, file, "--warmup=0s")
        if CASES[case] == 0:
            study.play_capped(case)
            # Enforcing nothing would cost nothing.
            result.check(case, "busy", CAPPED, Target("at most", 55))
        judge(run, case)
    conclude(run)
    hops.check_failures(run)


BENCHMARK = Benchmark("sharing", "two tenants on one GPU, or in turn", measure, list(CASES), 2)

"""A whole experiment's jobs in the simulator, and the gateway cores and bandwidth they need."""

from bench import command, emulated, hops
from bench.result import GATEWAY, Figure, Plot
from bench.run import Benchmark, Run
from bench.traffic import Load
from bench.usage import CpuMeter
from harness.emulator import Emulator
from harness.gateway import one_pool

# Rows in each call: a T4's peak, over the jobs that it carried and their events a second.
ROWS = {"deeptau_nosplit": 6, emulated.PARTICLENET: 4, "deepmet": 2}
EVENTS_PER_JOB = 3.95
JOBS_PER_SERVER, GPUS_PER_SERVER = 100, 4
SERVERS = (25, 250)
IN_FLIGHT = 8
MEASURED, TOTAL = "one request, measured", "all three"
PLOTS = [
    Plot("How many gateway cores do the jobs need?", "cores"),
    Plot("How much bandwidth?", "gbit"),
    Plot("How long do the slowest calls take?", "p99"),
]


def measure_cost(run: Run) -> None:
    server = run.lab.enter_context(Emulator(run.lab.path("emulator"), models=list(ROWS)))
    with hops.gateway(run, one_pool(server.address)) as gateway:
        for _, model, rows in run.rounds(ROWS):
            seconds = run.seconds(1.5)
            load = Load(
                model, str(rows), concurrency=IN_FLIGHT, seconds=seconds, credentials=hops.CALLER
            )
            meter = CpuMeter(gateway.pid)
            outcome = emulated.send(gateway.address, load, server)
            cpu_us = meter.microseconds() / outcome.report["requests"]
            hops.record(run, MEASURED, model, outcome, cpu_us=cpu_us)


def measure(run: Run) -> None:
    result = run.result
    result.servers = f'simulated T4s; for "{MEASURED}", emulated and answering at once'
    calls = ", ".join(f"{rows} rows of {model}" for model, rows in ROWS.items())
    result.method = f"""
        The real scheduler runs in the simulator, in front of servers of {GPUS_PER_SERVER} T4s that
        each hold all three models. A job has four threads. Each thread calls each model, with a
        random pause of a second on average between a reply and that model's next call. That is
        about the {EVENTS_PER_JOB} events a second of a CMS job (arXiv:2402.15366). The calls are
        assumed to be {calls}. {emulated.PROFILES} The simulated network has no limit.

        Cores and bandwidth are computed, not observed. Bandwidth is the simulated rate times the
        tensors' size, which comes into the gateways and goes out again. Cores are that rate times
        the CPU time of such a request through the real {GATEWAY}, with tenants and metrics, over
        gRPC on loopback without TLS, from one client with {IN_FLIGHT} in flight to one server.
        [More connections and servers](connections.md) add a little, and a network card changes the
        kernel's part. The pause and the rows come from the published event rate, so reaching it
        shows only that the pool keeps up."""
    result.columns = {
        "rate": "Requests/s",
        "p99": "p99, ms",
        "gpus": "GPUs busy",
        "gbit": "Gbit/s",
        "cores": "Gateway cores",
        "cpu_us": "CPU per request, µs",
    }
    result.plots = PLOTS

    measure_cost(run)
    t4 = emulated.start(run, "T4", list(ROWS))
    profiles = {model: emulated.profile(t4, model) for model in ROWS}
    flags = [
        f"--model={model},{it.fixed_ms},{it.row_ms},{it.max_rows},{ROWS[model]}"
        for model, it in profiles.items()
    ]
    for servers in SERVERS[:1] if run.quick else SERVERS:
        jobs, kept = servers * JOBS_PER_SERVER, []
        for repeat in range(run.repeats):
            size = ("--jobs", jobs, "--servers", servers, "--seed", 1 + repeat)
            lines = command.read(run, "scale", *size, *flags)
            for line in lines:
                model, rate = line.subject, line.values["rate"]
                line.values["gbit"] = rate * ROWS[model] * profiles[model].row_bytes * 8 / 1e9
                line.values["cores"] = rate * result.values(MEASURED, model, "cpu_us")[repeat] / 1e6
                result.record(line.case, model, None, **line.values)
            sums = {
                key: sum(line.values[key] for line in lines)
                for key in ("rate", "gpus", "gbit", "cores")
            }
            result.record(line.case, TOTAL, None, **sums)
            kept.append(min(line.values["rate"] for line in lines) / (jobs * EVENTS_PER_JOB))
        name = f"Events a second of a job / the published {EVENTS_PER_JOB}"
        result.figures.append(Figure(line.case, name, kept, None))
    hops.check_failures(run)


BENCHMARK = Benchmark("scale", "2,500 and 25,000 simulated jobs, and what they need", measure)

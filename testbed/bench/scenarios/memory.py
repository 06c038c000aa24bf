"""Resident memory when thousands of connections offer far more than the budget."""

import argparse
import math
from concurrent.futures import wait

from bench import traffic, usage
from bench.options import positive
from bench.result import GATEWAY, NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from harness.address import Address
from harness.emulator import Emulator
from harness.gateway import one_pool
from harness.generators import Protocol

KIB, MIB = 2**10, 2**20
MODEL, ROW_BYTES = "deepmet", 198_000
PROTOCOLS: dict[str, Protocol] = {"grpc": "grpc", "http": "http"}
PLOTS = [
    Plot("Does the gateway stay within its allowance?", "ratio"),
    Plot("How much memory is that?", "peak"),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory").add_argument
    # One emulated GPU takes this model's input about as fast as a small machine can send it.
    add("--profile", default="cpu", help="the emulator's; default: cpu, so that a backlog forms")
    add("--gpus", type=positive(int), default=1, metavar="N", help="the emulator's; default: 1")


def flood(run: Run, case: str, server: Address, load: Load, budget: int) -> None:
    limits = {"memory": f"{budget // MIB}MiB", "message_size": f"{budget // MIB // 8}MiB"}
    gateway = run.lab.gateway({**one_pool(server), "limits": limits})
    idle = usage.descriptors(gateway.pid)
    call = run.lab.background(traffic.send, gateway.address, load, [server])
    connections, queued = 0, 0.0
    while not wait([call], timeout=0.25).done:
        connections = max(connections, usage.descriptors(gateway.pid) - idle)
        queued = max(queued, gateway.metric("tidegate_queue_length"))
    outcome, peak = call.result(), usage.peak_resident_bytes(gateway.pid)
    gateway.kill()

    # Only clients that were seen connected together earn an allowance.
    connections = min(connections, load.count or 0)
    allowed = budget * 1.25 + 128 * KIB * connections
    run.record(
        case,
        GATEWAY,
        outcome,
        peak=peak / MIB,
        allowed=allowed / MIB,
        ratio=peak / allowed,
        connections=connections,
        queued=queued,
        unserved=(load.count or 0) - outcome.report["requests"],
    )


def measure(run: Run) -> None:
    result, profile, gpus = run.result, run.options.profile, run.options.gpus
    budget, count = (32 * MIB, 300) if run.quick else (512 * MIB, 5000)
    rows = math.ceil(10 * budget / count / ROW_BYTES)
    result.servers = f"emulated, with --profile {profile} --gpus {gpus}"
    result.method = f"""
        {count:,} connections each send one {MODEL} request of {rows * ROW_BYTES / 1e6:.2f} MB at
        once, {count * rows * ROW_BYTES / budget:.1f} times the gateway's memory budget of
        {budget // MIB} MiB. The emulated server is slower than the senders, so a backlog forms.
        Each of the {run.repeats} repeats has a new gateway.

        Peak memory is the gateway's VmHWM. It is allowed the budget, plus 25%, plus 128 KiB for
        each connection. Connections and the queue's length are sampled four times a second."""
    result.columns = {
        "peak": "Peak, MiB",
        "allowed": "Allowed, MiB",
        "ratio": "Peak / allowed",
        "connections": "Connections",
        "queued": "Longest queue",
        "unserved": "Not served",
    }
    result.plots = PLOTS

    emulator = Emulator(run.lab.path("emulator"), profile, gpus, [MODEL])
    server = run.lab.enter_context(emulator).address
    for _, case, protocol in run.rounds({case: PROTOCOLS[case] for case in run.cases}):
        load = Load(
            MODEL, str(rows), protocol=protocol, connections=count, concurrency=count, count=count
        )
        flood(run, case, server, load, budget)
    for case in run.cases:
        result.check(case, "ratio", GATEWAY, Target("at most", 1, every_repeat=True))
        result.check(case, "unserved", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark(
    "memory",
    "resident memory under ten times the budget",
    measure,
    list(PROTOCOLS),
    repeats=2,
    add_options=add_options,
)

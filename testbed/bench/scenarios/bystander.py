"""A normal client beside many that stall."""

import json
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bench import stalled, traffic, usage
from bench.result import NO_FAILURES, Plot
from bench.run import Benchmark, Run
from bench.traffic import Ledger, Load
from harness import messages
from harness.address import Address
from harness.emulator import Emulator
from harness.gateway import Gateway, one_pool
from harness.generators import Protocol
from harness.waiting import wait_until

ALONE, BESIDE = "alone", "beside them"
DECLARED = 200 * 2**20  # Under the default message limit, so it is not simply refused.
# Its reply is twice HTTP/2's default window, and as JSON several times a socket's buffers.
MODEL, SHAPE = "facile_all_v2", (32_000, 47)
PATH = f"{messages.model_path(MODEL)}/infer"


@cache
def grpc_body() -> bytes:
    request = messages.grpc_request(MODEL, {"input": tensor()}).SerializeToString()
    return stalled.grpc_prefix(len(request)) + bytes(request)


@cache
def tensor() -> np.ndarray[tuple[int, ...], np.dtype[np.float32]]:
    return np.random.default_rng(1).random(SHAPE, dtype=np.float32)


def declare_grpc(connection: socket.socket) -> None:
    stalled.GrpcCall(connection).send(stalled.grpc_prefix(DECLARED), end=False)


def declare_http(connection: socket.socket) -> None:
    stalled.post(connection, PATH, b"", b"", DECLARED)


def unread_grpc(connection: socket.socket) -> None:
    stalled.GrpcCall(connection).send(grpc_body(), end=True)


def unread_http(connection: socket.socket) -> None:
    data = tensor().tobytes()
    description = {"name": "input", "datatype": "FP32", "shape": SHAPE}
    inputs = [{**description, "parameters": {"binary_data_size": len(data)}}]
    header = json.dumps({"inputs": inputs}).encode()
    stalled.post(connection, PATH, header, data, len(header) + len(data))


@dataclass(frozen=True)
class Case:
    protocol: Protocol
    stall: Callable[[socket.socket], None]
    is_served: bool


CASES = {
    "silent-grpc": Case("grpc", declare_grpc, is_served=False),
    "silent-http": Case("http", declare_http, is_served=False),
    "unread-grpc": Case("grpc", unread_grpc, is_served=True),
    "unread-http": Case("http", unread_http, is_served=True),
}
PLOTS = [
    Plot("Do stalled clients take throughput from a normal one?", "rate"),
    Plot("Do they delay its slowest requests?", "p99"),
]


def stall(clients: ExitStack, case: Case, count: int, gateway: Gateway, server: Address) -> None:
    """Returns once the work is done, so that only the stalling is measured, not the upload."""
    ledger = Ledger([server], MODEL)
    for _ in range(count):
        case.stall(clients.enter_context(stalled.connect(getattr(gateway.address, case.protocol))))
    if case.is_served:
        wait_until(lambda: ledger.served() >= count, "the server to answer the stalled clients")


def measure(run: Run) -> None:
    result, seconds, count = run.result, run.seconds(2), 20 if run.quick else 200
    result.servers = "emulated, answering at once"
    result.method = f"""
        A normal client keeps 8 requests of 200 kB in flight for {seconds:g} s, alone and beside
        {count} stalled clients of the same protocol, alternately, {run.repeats} times. The gateway
        has default settings.

        A silent client declares a message of {DECLARED // 2**20} MiB, in the gRPC prefix or in
        content-length, and sends no more. An unread client sends {SHAPE[0]:,} rows to {MODEL} and
        never reads the reply, which is binary over gRPC and JSON over HTTP. The measurement starts
        when the server has answered them all. The gateway's open descriptors, counted at its end,
        show that they were still connected."""
    result.columns = {
        "p50": "p50, ms",
        "p99": "p99, ms",
        "rate": "Requests/s",
        "descriptors": "Descriptors",
        "failed": "Failed",
    }
    result.plots = PLOTS

    emulator = Emulator(run.lab.path("emulator"), models=["echo", MODEL])
    server = run.lab.enter_context(emulator).address
    gateway = run.lab.gateway(one_pool(server))
    normal = Load("echo", shape="INPUT:50000", concurrency=8, warmup=0.3, seconds=seconds)
    for name in run.cases:
        case = CASES[name]
        load = replace(normal, protocol=case.protocol)
        for _, subject, others in run.rounds({ALONE: 0, BESIDE: count}):
            with ExitStack() as clients:
                stall(clients, case, others, gateway, server)
                outcome = traffic.send(gateway.address, load, [server])
                descriptors = usage.descriptors(gateway.pid)
            run.record(
                name,
                subject,
                outcome,
                p50=outcome.latency_ms("p50"),
                p99=outcome.latency_ms("p99"),
                rate=outcome.report["requests_per_second"],
                descriptors=descriptors,
            )
        for column in ("p50", "p99", "rate"):
            result.compare(name, column, BESIDE, ALONE)
        result.check(name, "failed", BESIDE, NO_FAILURES)


BENCHMARK = Benchmark("bystander", "a normal client beside many that stall", measure, list(CASES))

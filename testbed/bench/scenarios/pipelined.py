"""A sequence whose client sends its steps without waiting, to a server that is far away."""

import itertools
import time
from dataclasses import asdict, replace

from bench.result import GATEWAY, Plot, Target
from bench.run import Benchmark, Run
from harness import messages, models
from harness.rpc import Rpc, Stream
from harness.wan import Wan

CASE, DIRECT, MODEL = "20ms", "direct", "accumulator"
ROUND_TRIP_MS = 20
# Sizes a run, and is about what a direct stream does.
STEPS_PER_SECOND = 2000
# A run is cut off after this many times its expected length.
PATIENCE = 4
MODULUS = 1_000_003
PLOTS = [Plot("How fast does a pipelined sequence run over a long path?", "steps")]


def stream_steps(rpc: Rpc, sequence: int, count: int, timeout: float) -> dict[str, float]:
    steps = range(1, count + 1)
    requests = [
        messages.grpc_request(
            MODEL,
            messages.step(step),
            sequence_id=sequence,
            sequence_start=step == 1,
            sequence_end=step == count,
        )
        for step in steps
    ]
    began, stream = time.monotonic(), Stream(rpc, timeout)
    for request in requests:
        stream.send(request)
    replies = stream.finish().reply
    seconds = time.monotonic() - began

    # Each state folds in all steps before it, and so shows that the model ran them in order.
    states = itertools.accumulate(steps, lambda state, step: (31 * state + step) % MODULUS)
    right = sum(
        not reply.error_message and messages.first_output(reply.infer_response) == [state]
        for reply, state in zip(replies, states, strict=False)
    )
    return {"steps": right / seconds, "failed": count - right}


def measure(run: Run) -> None:
    result, lab, seconds = run.result, run.lab, run.seconds(1.5)
    count = round(STEPS_PER_SECOND * seconds)
    result.method = f"""
        A client sends the {count:,} steps of one sequence on one gRPC stream, without waiting for
        replies. An emulated path with a round trip of {ROUND_TRIP_MS} ms lies before the server,
        whose model answers at once. The client crosses it directly, or calls a gateway that does.
        The two alternate, {run.repeats} times.

        A step counts if its reply has the state that all steps up to it give in order. The others
        have failed, as have those that are left after {PATIENCE * seconds:g} s."""
    result.columns = {"steps": "Steps/s", "failed": "Failed"}
    result.plots = PLOTS

    # A run that is cut off keeps its slot.
    server = lab.triton(models.accumulator(slots=2 * run.repeats + 2))
    run.uses_triton(server, "with a sequence model")
    path = lab.enter_context(Wan(lab.path("wan"), server.address.grpc, ROUND_TRIP_MS))
    far = replace(server.address, grpc=path.address)
    gateway = lab.gateway({"pools": {"main": {"backends": [asdict(far)]}}})

    clients, sequences = (
        {GATEWAY: lab.rpc(gateway.address), DIRECT: lab.rpc(far)},
        itertools.count(1),
    )
    for rpc in clients.values():
        # Opens the connections.
        stream_steps(rpc, next(sequences), 10, PATIENCE * seconds)
    for _, subject, rpc in run.rounds(clients):
        values = stream_steps(rpc, next(sequences), count, PATIENCE * seconds)
        run.record_values(CASE, subject, None, **values)
    result.compare(CASE, "steps", GATEWAY, DIRECT, Target("at least", 0.9))
    result.check_failures(CASE, [CASE], list(clients))


BENCHMARK = Benchmark("pipelined", "a sequence's steps over a long path", measure, [CASE])

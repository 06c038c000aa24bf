"""One tenant's short deadlines harm no server and no other tenant.

Triton 2.51 can die of SIGSEGV when a gRPC inference is cancelled, or its deadline passes, during
its upload or just as its reply is ready. So the gateway must show it neither.
"""

import os
import random
import time
from collections import Counter
from functools import partial

import grpc
import numpy as np
import pytest

from harness import metrics, models
from harness.gateway import one_pool
from harness.load import CheckedLoad
from harness.messages import floats, grpc_request
from harness.waiting import PATIENCE, wait_until
from support import ROW, row_sum
from tenancy import OTHER, SCAN, with_tokens

# The crashes are races, so a longer run finds more.
SECONDS = min(float(os.environ.get("TIDEGATE_DEADLINE_SECONDS", 15)), 180)
RATE = 200
MIB = 1 << 18  # In numbers of four bytes.


def unary(rpc, message, deadline):
    call = rpc.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    return call.future(message, timeout=deadline, metadata=rpc.headers)


def streamed(rpc, message, deadline):
    call = rpc.channel.stream_unary("/inference.GRPCInferenceService/ModelStreamInfer")
    return call.future(iter([message]), timeout=deadline, metadata=rpc.headers)


def hurry(rpc, message, kinds):
    """Calls with deadlines from 1 to 20 ms. Returns how often each code came."""
    chance, calls, start = random.Random(1), [], time.monotonic()
    while (now := time.monotonic() - start) < SECONDS:
        time.sleep(max(0, len(calls) / RATE - now))
        send = chance.choice(kinds)
        calls.append(send(rpc, message, chance.uniform(0.001, 0.020)))
    return Counter(call.code() for call in calls)


def ordinary():
    request = grpc_request("wide", floats(np.ones((1, MIB))))
    return models.sleeper("wide", width=MIB, fixed_ms=0), request, (unary, streamed)


def decoupled():
    text = np.array([b"word".ljust(4 * MIB)], dtype=object)
    return models.words("wide"), grpc_request("wide", {"text_input": text}), (streamed,)


@pytest.mark.parametrize("case", [ordinary, decoupled])
def test_large_requests_with_short_deadlines_kill_no_server(lab, case):
    wide, request, kinds = case()
    servers = lab.tritons(2, wide, models.sleeper())
    # With a short hold, a failure does not wait a minute for dead servers.
    tables = {"tenants": with_tokens(scan={}, other={}), "scheduling": {"hold": "5s"}}
    gateway = lab.front(*servers, **tables)

    with CheckedLoad(gateway.address, "sleeper", row_sum, 3, OTHER) as load:
        codes = hurry(lab.rpc(gateway.address, SCAN), request.SerializeToString(), kinds)
        # A crashing Triton lingers while it prints its stack.
        assert [x.folder for x in servers if not x.running or "Signal (" in x.log()] == []
        load.advance()
    assert load.failures == []
    assert codes[grpc.StatusCode.DEADLINE_EXCEEDED] > 0
    assert gateway.metric("tidegate_backend_requests_total", model="wide") > 0


@pytest.mark.parametrize("send", [unary, streamed])
@pytest.mark.parametrize("ending", ["deadline", "cancel"])
def test_a_request_that_was_sent_is_never_cut_short(lab, send, ending):
    """What the test above relies on, without the race: Triton runs only calls that are alive."""
    log, gate = lab.path("batches"), lab.gate()
    server = lab.triton(models.sleeper(max_batch_size=1, log=log))
    gateway = lab.gateway(one_pool(server.address, window=64))
    rpc = lab.rpc(gateway.address)
    running = rpc.submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()

    message = grpc_request("sleeper", ROW, request_id="abandoned").SerializeToString()
    calls = [send(rpc, message, 2 if ending == "deadline" else PATIENCE) for _ in range(4)]
    pending = partial(metrics.total, server.address.metrics, "nv_inference_pending_request_count")
    wait_until(lambda: pending() == 4, "the requests to reach the server")
    for call in calls:
        if ending == "cancel":
            call.cancel()
    wait_until(lambda: all(call.done() for call in calls), "the calls to end")
    wait_until(lambda: gateway.metric("tidegate_requests_total") == 4, "the gateway to notice")

    gate.open()
    assert running.code().name == "OK"
    assert rpc.infer(grpc_request("sleeper", ROW)).code == "OK"
    assert [batch["ids"] for batch in models.read_batches(log)].count(["abandoned"]) == 4

"""Triton's `timeout` parameter ends a wait in the gateway only where it would in Triton."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness import models
from harness.gateway import one_pool
from harness.messages import first_output, grpc_request, step
from harness.rpc import Stream, outcome
from support import ROW

TIMEOUT_US = 50_000
SERVED, EXPIRED = ("OK", ""), ("UNAVAILABLE", "Request timeout expired")
LIMITED = {"default_timeout_microseconds": 200_000_000}
HONOURING = {**LIMITED, "allow_timeout_override": True}
LEVELS = {"priority_levels": 2, "default_priority_level": 2}

BATCHERS = {
    "unbatched": None,
    "plain": {},
    "no_override": {"default_queue_policy": LIMITED},
    "no_default": {"default_queue_policy": {"allow_timeout_override": True}},
    "honouring": {"default_queue_policy": HONOURING},
    "delaying": {"default_queue_policy": {**HONOURING, "timeout_action": "DELAY"}},
    "urgent_only": {**LEVELS, "priority_queue_policy": {"1": HONOURING}},
    "but_urgent": {**LEVELS, "default_queue_policy": HONOURING, "priority_queue_policy": {"1": {}}},
}


def with_batcher(name, log):
    model = models.sleeper(name, max_batch_size=1, log=log)
    return replace(model, config={**model.config, "dynamic_batching": BATCHERS[name]})


@pytest.fixture(scope="module")
def pair(module_lab):
    """A server, and a gateway whose window is so narrow that requests wait in its own queue."""
    log = module_lab.path("batches")
    held = {name: with_batcher(name, log) for name in BATCHERS}
    ensembles = [models.wrapper(f"around_{name}", held[name]) for name in ("plain", "honouring")]
    server = module_lab.triton(*held.values(), *ensembles, models.accumulator())
    gateway = module_lab.gateway(one_pool(server.address, window=1))
    return SimpleNamespace(server=server, gateway=gateway, log=log)


def outlast_the_timeout():
    time.sleep(6 * TIMEOUT_US / 1e6)


def wait_too_long(lab, address, model, **parameters):
    """The outcomes of requests that are kept waiting beyond their timeout."""
    gate, rpc = lab.gate(), lab.rpc(address)
    running = rpc.submit(grpc_request(model, ROW, **gate.parameters))
    gate.await_arrivals()
    request = grpc_request(model, ROW, timeout=TIMEOUT_US, **parameters)
    calls = [rpc.submit(request) for _ in range(6)]
    outlast_the_timeout()
    gate.open()
    assert running.code().name == "OK"
    return [(each.code, each.text) for each in map(outcome, calls)]


@pytest.mark.parametrize(
    ("model", "priority"),
    [
        *((name, 0) for name in ("unbatched", "plain", "no_override", "no_default", "delaying")),
        ("urgent_only", 0),
        ("urgent_only", 9),
        ("but_urgent", 1),
        ("around_plain", 0),
    ],
)
def test_where_triton_ignores_it_all_are_served(pair, lab, model, priority):
    for target in (pair.server, pair.gateway):
        assert wait_too_long(lab, target.address, model, priority=priority) == [SERVED] * 6


@pytest.mark.parametrize(
    ("model", "priority"),
    [("honouring", 0), ("urgent_only", 1), ("but_urgent", 0), ("but_urgent", 9)],
)
def test_where_triton_honours_it_requests_expire(pair, lab, model, priority):
    assert EXPIRED in wait_too_long(lab, pair.server.address, model, priority=priority)
    assert wait_too_long(lab, pair.gateway.address, model, priority=priority) == [EXPIRED] * 6


def test_an_ensembles_step_judges_it(pair, lab):
    expired = ("UNAVAILABLE", "in ensemble 'around_honouring', Request timeout expired")
    assert expired in wait_too_long(lab, pair.server.address, "around_honouring")
    assert set(wait_too_long(lab, pair.gateway.address, "around_honouring")) <= {SERVED, expired}


def test_where_it_is_ignored_the_model_sees_it_unchanged(pair, lab, transport):
    client = lab.client(pair.gateway.address, transport)
    assert client.infer("plain", ROW, request_id=transport, timeout=TIMEOUT_US).output == [10]
    (batch,) = (each for each in models.read_batches(pair.log) if each["ids"] == [transport])
    assert batch["timeouts_us"] == [TIMEOUT_US]


def test_the_steps_of_a_running_sequence_never_expire(pair, lab):
    for target in (pair.server, pair.gateway):
        gate, stream = lab.gate(), Stream(lab.rpc(target.address))
        for flags in ({"sequence_start": True, **gate.parameters}, {}, {"sequence_end": True}):
            stream.send(grpc_request("accumulator", step(1), sequence_id=7, timeout=60, **flags))
        gate.await_arrivals()
        outlast_the_timeout()
        gate.open()
        replies = stream.finish().reply
        assert [reply.error_message for reply in replies] == [""] * 3
        assert [first_output(reply.infer_response) for reply in replies] == [[1], [32], [993]]

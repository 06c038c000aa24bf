"""Nodes dial both of two gateways that share a real Valkey."""

import signal

import pytest

from harness import models
from harness.joined import await_holders, joinable, open_gateway, start_node
from harness.messages import step
from harness.valkey import Valkey, await_company
from replicated import await_everywhere

SEQUENCES = range(1, 7)


@pytest.fixture(scope="module")
def servers(module_lab):
    return module_lab.tritons(2, models.accumulator())


@pytest.fixture
def site(lab, servers):
    valkey = lab.enter_context(Valkey(lab.path("valkey")))
    config = {**joinable(), "replicas": {"valkey": valkey.address, "count": 2}}
    first, second = gateways = [open_gateway(lab, config) for _ in range(2)]
    nodes = [start_node(lab, first, x, "--gateway", second.join_address) for x in servers]
    for gateway in gateways:
        await_holders(gateway, "accumulator", 2)
    await_company(gateways)
    return gateways, nodes


def take_steps(lab, gateway, **flag):
    client = lab.client(gateway.address, "grpc", timeout=20)
    answers = [client.infer("accumulator", step(1), sequence_id=x, **flag) for x in SEQUENCES]
    return {answer.text or answer.output[0] for answer in answers}


def test_a_sequence_keeps_its_node_at_either_replica(lab, servers, site):
    (first, second), _ = site
    before = [server.successes("accumulator") for server in servers]
    assert take_steps(lab, first, sequence_start=True) == {1}
    assert take_steps(lab, second) == {32}
    first.kill()
    assert take_steps(lab, second, sequence_end=True) == {993}
    assert all(x.successes("accumulator") > n for x, n in zip(servers, before, strict=True))


def test_a_leaving_node_finishes_sequences_that_move_to_the_other_replica(lab, site):
    (first, second), nodes = site
    assert take_steps(lab, first, sequence_start=True) == {1}
    for node in nodes:
        node.signal(signal.SIGTERM)
    await_everywhere([first, second], lambda x: "up" not in x.backend_states().values(), "drains")
    assert take_steps(lab, second) == {32}
    assert take_steps(lab, second, sequence_end=True) == {993}
    assert [node.wait(20) for node in nodes] == [0, 0]

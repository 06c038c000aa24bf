"""Sequences stay on one server and in order, and are never replayed."""

import itertools

import pytest

from harness import models
from harness.client import IN_BAND, TRANSPORTS
from harness.load import CheckedLoad
from harness.messages import first_output, grpc_request, step
from harness.waiting import wait_until
from support import flags, row_sum, server_with, states

START, END = {"sequence_start": True}, {"sequence_end": True}
# Tests share servers, so each sequence takes a number of its own.
NUMBERS = itertools.count(1000)


def advance(client, sequence, value, **parameters):
    return client.infer("accumulator", step(value), sequence_id=sequence, **parameters)


def run_sequence(clients, sequence, steps):
    """Sends each step through the next client in turn, and returns the states or errors."""
    answers = [
        advance(client, sequence, value, **flags(position, len(steps)))
        for position, (value, client) in enumerate(zip(steps, itertools.cycle(clients)))
    ]
    return [answer.text or answer.output[0] for answer in answers]


@pytest.mark.parametrize("kind", [int, "run-{}".format], ids=["numeric", "string"])
def test_concurrent_sequences_keep_their_state(site, lab, transport, kind):
    steps = {kind(next(NUMBERS)): list(range(first, first + 20)) for first in range(12)}
    runs = {
        sequence: lab.background(
            run_sequence, [lab.client(site.gateway.address, transport)], sequence, values
        )
        for sequence, values in steps.items()
    }
    assert {sequence: run.result() for sequence, run in runs.items()} == {
        sequence: states(values) for sequence, values in steps.items()
    }


def test_a_sequence_may_change_transport_at_every_step(site, lab):
    gateway = lab.front(site.first, site.second, scheduling={"policy": "round-robin"})
    clients = [lab.client(gateway.address, transport) for transport in TRANSPORTS]
    for sequence in (next(NUMBERS), f"run-{next(NUMBERS)}"):
        assert run_sequence(clients, sequence, range(9)) == states(range(9))


def test_steps_sent_ahead_on_a_stream_run_in_order(site, lab):
    sequences = [next(NUMBERS) for _ in range(4)]
    requests = [
        grpc_request("accumulator", step(n), sequence_id=sequence, **flags(n, 50))
        for n in range(50)
        for sequence in sequences
    ]
    result = lab.rpc(site.gateway.address).stream(requests)
    outputs = [first_output(message.infer_response)[0] for message in result.reply]
    assert outputs == [state for state in states(range(50)) for _ in sequences]


def test_a_number_and_its_digits_are_different_sequences(site, lab, transport):
    client, number = lab.client(site.gateway.address, transport), next(NUMBERS)
    advance(client, number, 1, **START)
    advance(client, str(number), 2, **START)
    assert advance(client, number, 0, **END).output == [31]
    assert advance(client, str(number), 0, **END).output == [62]


def test_a_new_start_replaces_a_live_sequence(site, lab, transport):
    client, sequence = lab.client(site.gateway.address, transport), next(NUMBERS)
    assert advance(client, sequence, 5, **START).output == [5]
    assert run_sequence([client], sequence, [1, 2]) == states([1, 2])


@pytest.mark.parametrize(
    "parameters",
    [
        pytest.param({}, id="no-id"),
        pytest.param({"sequence_id": 0, **START}, id="zero"),
        pytest.param({"sequence_id": "", **START}, id="empty"),
        pytest.param({"sequence_id": 7}, id="not-started"),
        pytest.param({"sequence_id": "seven", **END}, id="not-started-string"),
        pytest.param({"sequence_id": "x" * 129, **START}, id="too-long"),
        pytest.param({"sequence_id": True}, id="id-type"),
        pytest.param({"sequence_id": 7, "sequence_start": 1}, id="flag-type"),
    ],
)
def test_sequence_errors_are_tritons(site, lab, transport, parameters):
    ours, real = (
        lab.client(server.address, transport).infer("accumulator", step(1), **parameters)
        for server in (site.gateway, site.first)
    )
    assert real.code != "OK"
    assert ours == real


def test_a_step_after_the_end_gets_tritons_error(site, lab, transport):
    client, sequence = lab.client(site.gateway.address, transport), next(NUMBERS)
    assert run_sequence([client], sequence, [1, 2]) == states([1, 2])
    ours = advance(client, sequence, 3)
    assert ours == advance(lab.client(site.first.address, transport), sequence, 3)


def test_new_sequences_go_where_there_is_room(lab):
    # A start at a full server would wait in its backlog until the other sequence ends.
    servers = lab.tritons(2, models.accumulator(slots=1, idle_seconds=600))
    client = lab.client(lab.front(*servers).address, "grpc")
    assert advance(client, "lasting", 1, **START).output == [1]
    for sequence in range(1, 6):
        assert run_sequence([client], sequence, [1, 2]) == states([1, 2])
    assert advance(client, "lasting", 2, **END).output == [33]


def test_a_backlog_does_not_let_a_sequence_go_idle(lab):
    server = lab.triton(
        models.accumulator(idle_seconds=3), models.sleeper(fixed_ms=200, max_batch_size=1)
    )
    gateway = lab.front(server)
    client = lab.client(gateway.address, "grpc")
    # 30 requests of 0.2 s each: a step that waited its turn would come 3 s too late.
    with CheckedLoad(gateway.address, "sleeper", row_sum, clients=30) as load:
        load.advance(3)
        assert run_sequence([client], 1, range(5)) == states(range(5))
    assert load.failures == []


def test_a_sequence_whose_server_is_lost_is_told_and_not_replayed(lab, transport):
    servers = lab.tritons(2, models.accumulator())
    client, gate = lab.client(lab.front(*servers).address, transport), lab.gate()
    assert advance(client, 1, 5, **START).output == [5]
    running = lab.background(advance, client, 1, 6, **gate.parameters)
    server_with(gate.await_arrivals()[0], servers).kill()
    gate.open()

    answer = running.result()
    assert answer.code == (IN_BAND if transport == "stream" else "UNAVAILABLE")
    assert "lost" in answer.text
    assert advance(client, 1, 7).code != "OK"
    assert run_sequence([client], 1, [1, 2]) == states([1, 2])
    assert len(gate.arrivals()) == 1


def test_a_server_that_restarted_between_steps_has_lost_the_sequence(lab):
    server = lab.triton(models.accumulator())
    gateway = lab.front(server)
    client = lab.client(gateway.address, "grpc")
    assert advance(client, 1, 5, **START).output == [5]
    server.kill()
    wait_until(lambda: not gateway.is_up(server.address), "the loss to show")
    server.start()
    wait_until(lambda: gateway.is_up(server.address), "the server to rejoin")
    answer = advance(client, 1, 6)
    assert answer.code == "UNAVAILABLE"
    assert "lost" in answer.text


def test_a_start_that_may_have_run_is_not_replayed(lab):
    servers = lab.tritons(2, models.accumulator())
    client, gate = lab.client(lab.front(*servers).address, "grpc"), lab.gate()
    running = lab.background(advance, client, 1, 5, **START, **gate.parameters)
    server_with(gate.await_arrivals()[0], servers).kill()
    gate.open()
    assert "lost" in running.result().text
    assert len(gate.arrivals()) == 1

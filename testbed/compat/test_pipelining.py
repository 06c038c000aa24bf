"""A sequence's steps from one stream go to its server in order, without waiting for replies."""

import pytest

from harness import metrics, models
from harness.messages import first_output, grpc_request, step
from harness.rpc import Stream
from harness.waiting import wait_until
from support import flags, server_with, states

LENGTH = 40


def send_sequence(stream, gate=None, stops_at=None):
    for n in range(LENGTH):
        parameters = flags(n, LENGTH) | (gate.parameters if n == stops_at else {})
        stream.send(grpc_request("accumulator", step(n), "", str(n), sequence_id=77, **parameters))


def receive(stream, count=LENGTH):
    """The ids of the next replies, and their states or errors."""
    messages = [stream.receive() for _ in range(count)]
    return (
        [x.infer_response.id for x in messages],
        [x.error_message or first_output(x.infer_response)[0] for x in messages],
    )


def stuck_sequence(lab, gateway, servers, stops_at):
    """Returns once later steps are inside the server whose gate holds the step `stops_at`."""
    stream, gate = Stream(lab.rpc(gateway.address)), lab.gate()
    # The first sequence tells the gateway what a step costs, and so how many may be out.
    send_sequence(stream)
    assert receive(stream)[1] == states(range(LENGTH))
    send_sequence(stream, gate, stops_at)
    server = server_with(gate.await_arrivals()[0], servers)
    wait_until(
        lambda: metrics.total(server.address.metrics, "nv_inference_pending_request_count") >= 2,
        "later steps to reach the server",
    )
    return stream, gate, server


@pytest.mark.parametrize("stops_at", [0, 5], ids=["start", "middle"])
def test_later_steps_reach_the_server_before_an_earlier_one_is_answered(site, lab, stops_at):
    stream, gate, _ = stuck_sequence(lab, site.gateway, [site.first, site.second], stops_at)
    gate.open()
    assert receive(stream) == ([str(n) for n in range(LENGTH)], states(range(LENGTH)))


def test_a_step_that_fails_gets_its_own_error_as_from_triton(site, lab):
    faults = {3: {"fail_with": "out of luck"}}
    requests = [
        grpc_request(
            "accumulator", step(n), "1", str(n), sequence_id=78, **flags(n, 9), **faults.get(n, {})
        )
        for n in range(9)
    ]
    ours, real = site.ask_grpc("accumulator", lambda rpc: rpc.stream(requests))
    assert "out of luck" in real.reply[3].error_message
    assert ours == real


def test_steps_that_were_out_when_their_server_died_are_each_told_and_not_replayed(lab):
    servers = lab.tritons(2, models.accumulator())
    stream, gate, victim = stuck_sequence(lab, lab.front(*servers), servers, 5)
    assert receive(stream, 5)[1] == states(range(5))
    victim.kill()
    gate.open()

    ids, errors = receive(stream, LENGTH - 5)
    assert ids == [str(n) for n in range(5, LENGTH)]
    assert all("lost" in str(error) for error in errors), errors
    send_sequence(stream)
    assert receive(stream)[1] == states(range(LENGTH))
    assert len(gate.arrivals()) == 1

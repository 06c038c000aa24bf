"""Deadlines and cancellation hold while a request waits in the gateway."""

import http.client
from types import SimpleNamespace

import pytest

from harness import models
from harness.client import IN_BAND
from harness.gateway import one_pool
from harness.messages import grpc_request, json_request
from harness.rpc import Stream
from harness.waiting import wait_until
from support import ROW, jam, narrow_gateway, queue_length


@pytest.fixture
def jammed(lab):
    """A gateway whose only server is stuck, with `waiting` requests in its queue."""
    log = lab.path("batches")
    # Triton honours a request's timeout only when it is below the model's own.
    server = lab.triton(models.sleeper(max_batch_size=1, queue_timeout_us=200_000_000, log=log))
    gateway = narrow_gateway(lab, server)
    gate, calls = jam(lab, gateway, server)
    rpc, waiting = lab.rpc(gateway.address), queue_length(gateway)

    def await_extra(count):
        wait_until(lambda: queue_length(gateway) == waiting + count, f"{count} more in the queue")

    def drain():
        """Lets everything through, and returns the `timeout` of each named request that ran."""
        gate.open()
        assert [call.code().name for call in calls] == ["OK"] * len(calls)
        assert rpc.infer(grpc_request("sleeper", ROW)).code == "OK"
        return {b["ids"][0]: b["timeouts_us"][0] for b in models.read_batches(log) if b["ids"][0]}

    def dispatched():
        return gateway.metric("tidegate_backend_requests_total")

    return SimpleNamespace(
        gateway=gateway, rpc=rpc, await_extra=await_extra, drain=drain, dispatched=dispatched
    )


def assert_never_dispatched(jammed):
    jammed.await_extra(0)
    assert jammed.drain() == {}
    # Triton drops cancelled work too, so its log alone would not show a needless dispatch.
    wait_until(lambda: jammed.dispatched() >= 6, "the dispatches to be counted")
    assert jammed.dispatched() == 6


def test_a_grpc_deadline_ends_the_wait(jammed):
    request = grpc_request("sleeper", ROW, request_id="late")
    assert jammed.rpc.infer(request, timeout=0.5).code == "DEADLINE_EXCEEDED"
    assert_never_dispatched(jammed)


def test_tritons_timeout_parameter_ends_the_wait(jammed, lab, transport):
    client = lab.client(jammed.gateway.address, transport)
    answer = client.infer("sleeper", ROW, request_id="late", timeout=100_000)
    assert answer.code == (IN_BAND if transport == "stream" else "UNAVAILABLE")
    assert answer.text == "Request timeout expired"
    assert_never_dispatched(jammed)


def test_what_remains_of_the_timeout_is_passed_on(jammed, lab, transport):
    client = lab.client(jammed.gateway.address, transport)
    patient = lab.background(
        client.infer, "sleeper", ROW, request_id="patient", timeout=100_000_000
    )
    jammed.await_extra(1)
    # When this one has expired, the patient request has waited at least as long.
    assert jammed.rpc.infer(grpc_request("sleeper", ROW, timeout=200_000)).code == "UNAVAILABLE"
    assert 0 < jammed.drain()["patient"] <= 100_000_000 - 200_000
    assert patient.result().output == [10]


def test_a_cancelled_call_is_never_dispatched(jammed):
    call = jammed.rpc.submit(grpc_request("sleeper", ROW, request_id="abandoned"))
    jammed.await_extra(1)
    call.cancel()
    assert_never_dispatched(jammed)
    assert jammed.gateway.metric("tidegate_requests_total", outcome="cancelled") == 1


def test_a_cancelled_streams_messages_are_never_dispatched(jammed):
    stream = Stream(jammed.rpc)
    for _ in range(3):
        stream.send(grpc_request("sleeper", ROW, request_id="abandoned"))
    jammed.await_extra(3)
    stream.cancel()
    assert_never_dispatched(jammed)


def test_a_request_whose_http_client_hung_up_is_never_dispatched(jammed):
    connection = http.client.HTTPConnection(jammed.gateway.address.http, timeout=60)
    connection.request("POST", "/v2/models/sleeper/infer", json_request(ROW, "abandoned"))
    jammed.await_extra(1)
    connection.close()
    assert_never_dispatched(jammed)


def test_a_deadline_that_passes_in_triton_costs_no_other_request(lab):
    # Triton then ends the call several times over, which a strict HTTP/2 client takes amiss.
    log, gate = lab.path("batches"), lab.gate()
    server = lab.triton(models.sleeper(max_batch_size=1, log=log))
    rpc = lab.rpc(lab.gateway(one_pool(server.address, window=64)).address)
    patient = rpc.submit(grpc_request("sleeper", ROW, request_id="patient", **gate.parameters))
    gate.await_arrivals()
    for _ in range(8):
        assert rpc.infer(grpc_request("sleeper", ROW), timeout=0.3).code == "DEADLINE_EXCEEDED"
    gate.open()
    assert patient.code().name == "OK"
    assert [batch["ids"] for batch in models.read_batches(log)].count(["patient"]) == 1

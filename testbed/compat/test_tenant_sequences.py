"""Equal sequence ids of two tenants never meet."""

import itertools
import json

import pytest
from tritonclient.grpc import service_pb2

from harness.client import TRANSPORTS
from harness.messages import first_output, grpc_request, json_request, step, texts
from harness.web import fetch
from tenancy import bearer, send_bytes, with_tokens

START, END = {"sequence_start": True}, {"sequence_end": True}
NUMBERS = itertools.count(770_001)
WORD = texts("word")
TENANTS = with_tokens(ada={}, bo={})


@pytest.fixture(scope="module")
def gateway(site, witness, module_lab):
    """Each model is on one server, where both tenants' sequences must then live."""
    return module_lab.front(site.first, witness, tenants=TENANTS)


@pytest.fixture(params=[int, "run-{}".format], ids=["number", "text"])
def sequence(request):
    return request.param(next(NUMBERS))


def advance(client, sequence, value, **parameters):
    return client.infer("accumulator", step(value), sequence_id=sequence, **parameters)


def seen(output):
    return json.loads(output)["sequence"]


def test_two_tenants_keep_their_own_state(gateway, lab, transport, sequence):
    ada, bo = (lab.client(gateway.address, transport, credentials=bearer(x)) for x in TENANTS)
    assert advance(ada, sequence, 1, **START).output == [1]
    assert "START flag" in advance(bo, sequence, 9, **END).text
    assert advance(bo, sequence, 2, **START).output == [2]
    assert advance(ada, sequence, 0).output == [31]
    assert advance(bo, sequence, 0, **END).output == [62]
    assert advance(ada, sequence, 0, **END).output == [961]


def test_a_server_sees_one_id_for_each_tenant_on_every_transport(gateway, lab, sequence):
    def at_server(tenant):
        clients = [lab.client(gateway.address, x, credentials=bearer(tenant)) for x in TRANSPORTS]
        (only,) = {seen(x.infer("witness", WORD, sequence_id=sequence).output[0]) for x in clients}
        return only

    ids = [sequence, *map(at_server, TENANTS)]
    assert len(set(ids)) == 3
    assert {type(each) for each in ids} == {type(sequence)}


@pytest.mark.parametrize(
    "parameters",
    [
        pytest.param({"sequence_id": 7}, id="not-started"),
        pytest.param({"sequence_id": "seven", **END}, id="not-started-text"),
        pytest.param({"sequence_id": 0, **START}, id="zero"),
        pytest.param({"sequence_id": "", **START}, id="empty"),
        pytest.param({"sequence_id": "x" * 129, **START}, id="too-long"),
    ],
)
def test_errors_are_tritons_for_the_clients_own_id(site, gateway, lab, transport, parameters):
    ours, real = (
        lab.client(server.address, transport, credentials=bearer("ada")).infer(
            "accumulator", step(1), **parameters
        )
        for server in (gateway, site.first)
    )
    assert real.code != "OK"
    assert ours == real


def test_replies_are_tritons_for_the_clients_own_id(site, gateway, lab, sequence):
    parameters = {"sequence_id": sequence, **START, **END}
    request = grpc_request("accumulator", step(1), "1", **parameters)
    body = json_request(step(1), **parameters)

    def replies(address):
        rpc, path = lab.rpc(address, bearer("ada")), "/v2/models/accumulator/infer"
        http = fetch(address.http, "POST", path, body, credentials=bearer("ada"))
        return rpc.infer(request), rpc.stream([request]), http.json()

    assert replies(gateway.address) == replies(site.first.address)


def entry(key=b"\x0a\x0bsequence_id", value=b"\x12\x02\x10\x07", tag=b"\x22"):
    """One entry of a request's `parameters`; by default `sequence_id` with the number 7."""
    return tag + bytes([len(key + value)]) + key + value


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(entry(value=b"\x12\x02\x10\x05") + entry(), id="repeated-entry"),
        pytest.param(entry(key=b"\x0a\x01x\x0a\x0bsequence_id"), id="repeated-key"),
        pytest.param(entry(value=b"\x12\x03\x1a\x01x\x12\x02\x10\x07"), id="repeated-value"),
        pytest.param(entry(b"\x12\x02\x10\x07", b"\x0a\x0bsequence_id"), id="value-first"),
        pytest.param(entry(tag=b"\xa2\x00"), id="padded-tag"),
    ],
)
def test_no_protobuf_spelling_lets_a_tenant_choose_the_servers_id(gateway, witness, lab, spelling):
    def at_server(address):
        message = grpc_request("witness", WORD).SerializeToString() + spelling
        reply = send_bytes(lab.rpc(address, bearer("bo")), "ModelInfer", message).reply
        return reply and seen(first_output(service_pb2.ModelInferResponse.FromString(reply))[0])

    assert at_server(witness.address) == 7
    assert at_server(gateway.address) != 7


@pytest.mark.parametrize(
    "spelling",
    [
        rb'"parameters": {"sequence\u005fid": 7}',
        rb'"p\u0061rameters": {"sequence_id": 7}',
        b'"parameters": {"sequence_id": 7, "sequence_id": 5}',
        b'"parameters": {"sequence_id": 7}, "parameters": {"sequence_id": 5}',
        b'"parameters": {"sequence_id": 7}, "parameters": {}',
        rb'"parameters": {"sequence_id": 7, "sequence_id\u0000": 5}',
    ],
)
def test_no_json_spelling_lets_a_tenant_choose_the_servers_id(gateway, witness, spelling):
    def at_server(address):
        body = json_request(WORD)[:-1] + b", " + spelling + b"}"
        reply = fetch(address.http, "POST", "/v2/models/witness/infer", body, None, bearer("bo"))
        return reply.status == 200 and seen(reply.json()["outputs"][0]["data"][0])

    assert at_server(witness.address) == 7
    assert at_server(gateway.address) not in (5, 7)


@pytest.mark.parametrize(
    "spelling",
    [
        b'"parameters": {"sequence_id": 7}}\0 and more',
        b'"parameters": {"sequence_id": 7}} and more',
        b'"parameters": {"sequence_id": 7},}',
        b'"parameters": {"sequence_id": 7}, "other": [NaN, Inf, -Infinity]}',
        b'"parameters": {"sequence_id": 7}, "other": "\xff"}',
        b'"parameters": {"sequence_id": 7} /* note */}',
        b'"parameters": {"sequence_id": 7.0}}',
        b'"parameters": {"sequence_id": 7e0}}',
    ],
)
def test_json_that_only_a_server_might_accept_does_not_either(gateway, spelling):
    body = json_request(WORD)[:-1] + b", " + spelling
    path = "/v2/models/witness/infer"
    reply = fetch(gateway.address.http, "POST", path, body, None, bearer("bo"))
    assert reply.status != 200 or seen(reply.json()["outputs"][0]["data"][0]) != 7


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_generate_does_not_let_a_tenant_choose_the_servers_id(gateway, witness, route):
    def at_server(address):
        body = b'{"text_input": "word", "parameters": {"sequence_id": 7}}'
        reply = fetch(address.http, "POST", f"/v2/models/witness/{route}", body, None, bearer("bo"))
        told = json.loads(json.loads(reply.body.removeprefix(b"data:"))["text_output"])
        # Triton 2.51 passes it to the model as an ordinary parameter.
        return told["sequence"] or json.loads(told["parameters"])["sequence_id"]

    assert at_server(witness.address) == 7
    assert at_server(gateway.address) != 7

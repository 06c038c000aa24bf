"""Every kind of call works through a node, and gets Triton's own answer."""

import itertools
import json

import numpy as np
import pytest

from harness import metrics, models
from harness.joined import await_holders, joinable, open_gateway, start_node
from harness.messages import first_output, grpc_request, step, texts
from harness.relay import Relay
from harness.rpc import Stream
from harness.waiting import wait_until
from harness.web import connection_to, fetch
from harness.witness import FORWARD_HEADERS, witness_model
from support import GOOD_AND_BAD, ROW, flags, states
from tenancy import SCAN, with_tokens

NUMBERS = itertools.count(990_001)
SIZE = 1 << 18
RANDOM = np.random.default_rng(1).integers(0, 1 << 32, (1, SIZE), dtype=np.uint32)
TENSORS = {"random": RANDOM, "sparse": np.where(np.arange(SIZE) % 200, 0, RANDOM)}


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(
        models.affine(versions=(1, 2), on_negative="error"),
        models.affine("bits", datatype="UINT32"),
        models.accumulator(),
        models.words(),
        witness_model(),
        flags=FORWARD_HEADERS,
    )


@pytest.fixture(scope="module")
def gateway(module_lab, server):
    gateway = open_gateway(module_lab, {**joinable(), "control": {"models": True}})
    start_node(module_lab, gateway, server)
    await_holders(gateway, "words", 1)
    return gateway


def test_replies_and_errors_are_tritons(server, gateway, lab, transport):
    ours, real = (lab.client(each.address, transport) for each in (gateway, server))
    assert ours.infer("affine", ROW).output == [4, 6, 8, 10]
    for request in GOOD_AND_BAD:
        assert ours.infer(*request) == real.infer(*request)


@pytest.mark.parametrize("text", ["one two three", "", "one FAIL"])
def test_decoupled_replies_are_tritons(server, gateway, lab, text):
    request = grpc_request("words", texts(text), "1", "id", triton_enable_empty_final_response=True)
    assert lab.rpc(gateway.address).stream([request]) == lab.rpc(server.address).stream([request])
    call = "POST", "/v2/models/words/generate_stream", json.dumps({"text_input": text}).encode()
    ours, real = (fetch(each.address.http, *call) for each in (gateway, server))
    assert (ours.status, ours.body) == (real.status, real.body)
    assert ours.headers.get("content-type") == real.headers.get("content-type")


def test_decoupled_replies_are_not_held_back(gateway, lab):
    gate, connection = lab.gate(), connection_to(gateway.address.http)
    lab.callback(connection.close)
    body = json.dumps({"text_input": "early WAIT late", "parameters": gate.parameters})
    connection.request("POST", "/v2/models/words/generate_stream", body)
    events = connection.getresponse()
    assert b'"early"' in events.readline()
    gate.open()
    assert b'"late"' in events.read()

    gate, stream = lab.gate(), Stream(lab.rpc(gateway.address))
    stream.send(grpc_request("words", texts("early WAIT late"), **gate.parameters))
    assert first_output(stream.receive().infer_response) == ["early"]
    gate.open()
    assert [first_output(x.infer_response) for x in stream.finish().reply] == [["late"]]


def test_a_sequence_keeps_its_state(gateway, lab, transport):
    client, sequence = lab.client(gateway.address, transport), next(NUMBERS)
    answers = [
        client.infer("accumulator", step(n), sequence_id=sequence, **flags(n, 5)) for n in range(5)
    ]
    assert [answer.output for answer in answers] == [[x] for x in states(range(5))]


def test_pipelined_sequences_keep_their_order(gateway, lab):
    sequences = [str(next(NUMBERS)) for _ in range(3)]
    replies = lab.rpc(gateway.address).stream(
        grpc_request("accumulator", step(n), "", each, sequence_id=int(each), **flags(n, 40))
        for n, each in itertools.product(range(40), sequences)
    )
    assert {message.error_message for message in replies.reply} == {""}
    for each in sequences:
        own = [x.infer_response for x in replies.reply if x.infer_response.id == each]
        assert [first_output(x)[0] for x in own] == states(range(40))


def test_control_calls_are_answered_as_for_a_dialled_server(server, gateway, lab):
    dialled = lab.front(server, control={"models": True})
    ours, theirs = lab.rpc(gateway.address), lab.rpc(dialled.address)
    methods = ["ModelConfig", "ModelMetadata", "ModelReady"]
    for method, name, version in itertools.product(methods, ["affine", "absent"], ["", "1", "7"]):
        fields = {"name": name, "version": version}
        assert ours.call(method, **fields) == theirs.call(method, **fields), (method, fields)
    for method in ("RepositoryIndex", "ServerMetadata"):
        assert ours.call(method) == theirs.call(method), method

    paths = itertools.product(["affine", "absent"], ["", "/config", "/ready", "/trace/setting"])
    for path in [*(f"/v2/models/{model}{end}" for model, end in paths), "/v2", "/v2/logging"]:
        near, direct = (fetch(each.address.http, "GET", path) for each in (gateway, dialled))
        assert (near.status, near.body) == (direct.status, direct.body), path


def test_statistics_and_metrics_are_tritons(server, gateway, lab):
    assert lab.client(gateway.address, "grpc").infer("affine", ROW).code == "OK"
    entries = fetch(gateway.address.http, "GET", "/v2/models/affine/stats").json()["model_stats"]
    counted = sum(entry["inference_stats"]["success"]["count"] for entry in entries)
    assert counted == server.successes("affine") > 0

    name, where = "nv_inference_request_success", {"model": "affine", "pool": "batch"}
    real = metrics.total(server.address.metrics, name, model="affine")
    wait_until(lambda: gateway.metric(name, **where) == real, f"{name} to be {real}", 20)


def test_a_model_is_loaded_and_unloaded(server, gateway, lab):
    models.affine("spare").install(server.repository)
    assert lab.rpc(gateway.address).call("RepositoryModelLoad", model_name="spare").code == "OK"
    assert lab.client(gateway.address, "grpc").infer("spare", ROW).output == [3, 5, 7, 9]
    assert fetch(gateway.address.http, "POST", "/v2/repository/models/spare/unload").status == 200
    assert not gateway.has_model("spare")


@pytest.mark.parametrize(
    ("kind", "compression", "least", "most"),
    [("sparse", "auto", 0, 0.05), ("random", "auto", 1, 1.05), ("sparse", "off", 1, 1.05)],
)
def test_tensors_are_compressed_on_the_wire(server, lab, kind, compression, least, most):
    config = joinable()
    config["pools"]["batch"]["compression"] = compression
    gateway = open_gateway(lab, config)
    wire = lab.enter_context(Relay(gateway.join_address))
    start_node(lab, wire.address, server)
    await_holders(gateway, "bits", 1)

    request, rpc = grpc_request("bits", {"INPUT": TENSORS[kind]}), lab.rpc(gateway.address)
    expected = lab.rpc(server.address).infer(request).reply.raw_output_contents
    before = wire.sent, wire.received
    assert rpc.infer(request).reply.raw_output_contents == expected
    assert rpc.stream([request]).reply[0].infer_response.raw_output_contents == expected
    ratios = np.subtract((wire.sent, wire.received), before) / (2 * TENSORS[kind].nbytes)
    assert least < ratios.min() <= ratios.max() <= most


def test_a_node_learns_no_callers_identity(server, lab, transport):
    gateway = open_gateway(lab, {**joinable(), "tenants": with_tokens(scan={})})
    start_node(lab, gateway, server)
    client = lab.client(gateway.address, transport, credentials=SCAN)
    (seen,) = wait_until(lambda: client.infer("witness", texts("x")).output, "an answer")
    assert "parameters" in seen
    assert "scan" not in seen, "the tenant's name, which its token holds too"

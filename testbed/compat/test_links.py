"""Everything works through a relay, which reaches only the far gateway's gRPC port."""

import gzip
import itertools
import json

import numpy as np
import pytest

from harness import models
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.client import TRANSPORTS
from harness.messages import first_output, floats, grpc_request, json_request, step, texts
from harness.rpc import Stream
from harness.waiting import wait_until
from harness.web import connection_to, fetch
from linking import await_models, far_side, grpc_only, near_side, wire_bytes
from support import GOOD_AND_BAD, ROW, flags, states
from tenancy import await_scan, with_tokens

NUMBERS = itertools.count(880_001)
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
    )


@pytest.fixture(scope="module")
def far(module_lab, server):
    return far_side(module_lab, server, control={"models": True})[0]


@pytest.fixture(scope="module")
def relay(module_lab, far):
    gateway = module_lab.gateway(
        flags=["--backend", grpc_only(module_lab, far)], env=WITH_ADMIN_TOKEN
    )
    await_models(gateway, "affine", "bits", "accumulator", "words")
    return gateway


def test_replies_and_errors_are_tritons(server, relay, lab, transport):
    ours, real = (lab.client(each.address, transport) for each in (relay, server))
    assert ours.infer("affine", ROW).output == [4, 6, 8, 10]
    for request in GOOD_AND_BAD:
        assert ours.infer(*request) == real.infer(*request)


@pytest.mark.parametrize("text", ["one two three", "", "one FAIL", "long" * 500 + " short"])
def test_decoupled_replies_are_tritons(server, relay, lab, text):
    request = grpc_request("words", texts(text), "1", "id", triton_enable_empty_final_response=True)
    assert lab.rpc(relay.address).stream([request]) == lab.rpc(server.address).stream([request])
    call = "POST", "/v2/models/words/generate_stream", json.dumps({"text_input": text}).encode()
    ours, real = (fetch(each.address.http, *call) for each in (relay, server))
    assert (ours.status, ours.body) == (real.status, real.body)
    assert ours.headers.get("content-type") == real.headers.get("content-type")


def test_decoupled_replies_are_not_held_back(relay, lab):
    gate, connection = lab.gate(), connection_to(relay.address.http)
    lab.callback(connection.close)
    body = json.dumps({"text_input": "early WAIT late", "parameters": gate.parameters})
    connection.request("POST", "/v2/models/words/generate_stream", body)
    events = connection.getresponse()
    assert b'"early"' in events.readline()
    gate.open()
    assert b'"late"' in events.read()

    gate, stream = lab.gate(), Stream(lab.rpc(relay.address))
    stream.send(grpc_request("words", texts("early WAIT late"), **gate.parameters))
    assert first_output(stream.receive().infer_response) == ["early"]
    gate.open()
    assert [first_output(x.infer_response) for x in stream.finish().reply] == [["late"]]


def test_a_sequence_keeps_its_state(relay, lab, transport):
    client, sequence = lab.client(relay.address, transport), next(NUMBERS)
    answers = [
        client.infer("accumulator", step(n + 1), sequence_id=sequence, **flags(n, 5))
        for n in range(5)
    ]
    assert [answer.output for answer in answers] == [[x] for x in states(range(1, 6))]


def test_pipelined_sequences_keep_their_order(relay, lab):
    sequences = [str(next(NUMBERS)) for _ in range(3)]
    replies = lab.rpc(relay.address).stream(
        grpc_request("accumulator", step(n), "", each, sequence_id=int(each), **flags(n, 40))
        for n, each in itertools.product(range(40), sequences)
    )
    assert {message.error_message for message in replies.reply} == {""}
    for each in sequences:
        own = [x.infer_response for x in replies.reply if x.infer_response.id == each]
        assert [first_output(x)[0] for x in own] == states(range(40))


def test_more_sequences_than_slots_take_turns(relay, lab):
    def run(transport, sequence):
        client = lab.client(relay.address, transport)
        steps = (
            client.infer("accumulator", step(n), sequence_id=sequence, **flags(n, 6))
            for n in range(6)
        )
        return [answer.output or answer.text for answer in steps]

    calls = [lab.background(run, each, next(NUMBERS)) for each in TRANSPORTS * 7]
    assert [call.result() for call in calls] == [[[x] for x in states(range(6))]] * 21


def test_a_sequence_can_start_again_after_the_far_gateway_restarts(server, lab, transport):
    far, _ = far_side(lab, server)
    near, _ = near_side(lab, far)
    client, sequence = lab.client(near.address, transport), next(NUMBERS)
    assert client.infer("accumulator", step(1), sequence_id=sequence, **flags(0, 2)).output == [1]
    far.start()
    far.await_ready()
    last = client.infer("accumulator", step(1), sequence_id=sequence, **flags(1, 2))
    assert last.output == [32] or "sequence" in last.text
    assert client.infer("accumulator", step(2), sequence_id=sequence, **flags(0, 1)).output == [2]


def test_control_calls_get_the_far_sides_answers(far, relay, lab):
    ours, theirs = lab.rpc(relay.address), lab.rpc(far.address)
    assert ours.infer(grpc_request("affine", ROW)).code == "OK"
    methods = ["ModelConfig", "ModelMetadata", "ModelReady", "ModelStatistics"]
    for method, name, version in itertools.product(methods, ["affine", "absent"], ["", "1", "7"]):
        fields = {"name": name, "version": version}
        assert ours.call(method, **fields) == theirs.call(method, **fields), (method, fields)
    for method in ("RepositoryIndex", "ModelStatistics"):
        assert ours.call(method) == theirs.call(method), method

    paths = itertools.product(
        ["affine", "affine/versions/1", "affine/versions/7", "absent"],
        ["", "/config", "/ready", "/stats", "/trace/setting"],
    )
    calls = [("GET", f"/v2/models/{model}{end}") for model, end in paths]
    calls += [("GET", path) for path in ("/v2/health/ready", "/v2/models/stats", "/v2/logging")]
    for call in [*calls, ("POST", "/v2/repository/index")]:
        near, direct = (fetch(each.address.http, *call) for each in (relay, far))
        assert (near.status, near.body) == (direct.status, direct.body), call


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_model_is_loaded_and_unloaded(server, far, lab, protocol):
    near, _ = near_side(lab, far, control={"models": True})
    name = f"spare_{protocol}"
    models.affine(name).install(server.repository)

    def control(action):
        if protocol == "grpc":
            answer = lab.rpc(near.address).call(f"RepositoryModel{action}", model_name=name)
            assert answer.code == "OK", answer
        else:
            path = f"/v2/repository/models/{name}/{action.lower()}"
            reply = fetch(near.address.http, "POST", path)
            assert reply.status == 200, reply

    control("Load")
    assert lab.client(near.address, protocol).infer(name, ROW).output == [3, 5, 7, 9]
    control("Unload")
    assert not near.has_model(name)


def binary_exchange(lab, address, transport, values):
    """The raw output of the model `bits`."""
    request, rpc = grpc_request("bits", {"INPUT": values}), lab.rpc(address)
    if transport == "grpc":
        return rpc.infer(request).reply.raw_output_contents[0]
    if transport == "stream":
        return rpc.stream([request]).reply[0].infer_response.raw_output_contents[0]
    tensor = {"name": "INPUT", "datatype": "UINT32", "shape": values.shape}
    tensor["parameters"] = {"binary_data_size": values.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    length = "inference-header-content-length"
    body, headers = head + values.tobytes(), {length: str(len(head))}
    reply = fetch(address.http, "POST", "/v2/models/bits/infer", body, headers)
    return reply.body[int(reply.headers[length]) :]


@pytest.mark.parametrize(
    ("kind", "compression", "least", "most"),
    [("sparse", "auto", 0, 0.05), ("random", "auto", 1, 1.03), ("sparse", "off", 1, 1.03)],
)
def test_tensors_arrive_bit_for_bit(server, lab, transport, kind, compression, least, most):
    # Gateways of its own, since they remember which models' data did not shrink.
    near, _ = near_side(lab, far_side(lab, server)[0], pool={"compression": compression})
    values, before = TENSORS[kind], wire_bytes(near)
    expected = binary_exchange(lab, server.address, transport, values)
    assert len(expected) == values.nbytes
    for _ in range(3):
        assert binary_exchange(lab, near.address, transport, values) == expected
    ratios = np.subtract(wire_bytes(near), before) / (3 * values.nbytes)
    assert least < ratios.min() <= ratios.max() <= most


def test_headers_that_http2_forbids_do_not_cross(relay):
    headers = {"proxy-connection": "keep-alive", "keep-alive": "timeout=5", "te": "gzip"}
    reply = fetch(relay.address.http, "POST", "/v2/models/affine/infer", json_request(ROW), headers)
    assert reply.json()["outputs"][0]["data"] == [4, 6, 8, 10]


def test_a_clients_own_compression_works(relay, server):
    path, body = "/v2/models/affine/infer", gzip.compress(json_request(floats([[1] * 5000])))
    headers = {"content-encoding": "gzip", "accept-encoding": "gzip"}
    ours, real = (fetch(x.address.http, "POST", path, body, headers) for x in (relay, server))
    assert ours.headers["content-encoding"] == "gzip"
    assert gzip.decompress(ours.body) == gzip.decompress(real.body)


@pytest.mark.parametrize("end", ["deadline", "cancel", "stream-cancel", "hang-up"])
def test_a_request_that_is_given_up_leaves_the_far_queue(server, lab, end):
    far, admin = far_side(lab, server, tenants=with_tokens(scan={"cap": 0}))
    near, _ = near_side(lab, far, "scan")
    rpc, request = lab.rpc(near.address), grpc_request("affine", ROW)
    before = server.successes("affine")
    if end == "hang-up":
        connection = connection_to(near.address.http)
        connection.request("POST", "/v2/models/affine/infer", json_request(ROW))
        give_up = connection.close
    elif end == "stream-cancel":
        stream = Stream(rpc)
        stream.send(request)
        give_up = stream.cancel
    else:
        call = rpc.submit(request, timeout=3 if end == "deadline" else 600)
        give_up = call.code if end == "deadline" else call.cancel
    await_scan(admin, waiting=1)
    give_up()
    await_scan(admin, waiting=0)
    assert server.successes("affine") == before
    if end == "deadline":
        assert call.code().name == "DEADLINE_EXCEEDED"
        assert "tenant 'scan' is at its cap of 0 GPUs" in call.details()


def test_status_and_metrics_show_the_link(relay, lab):
    assert lab.client(relay.address, "grpc").infer("affine", floats([[0] * SIZE])).code == "OK"
    admin = Admin(relay)
    wait_until(lambda: admin.metric("tidegate_link_round_trip_seconds"), "a round trip")
    (backend,) = admin.status()["backends"]
    link = backend["link"]
    assert (link["is_gateway"], link["bandwidth_bytes_per_second"]) == (True, None)
    assert link["round_trip_seconds"] > 0
    for way in ("sent", "received"):
        assert 0 < link[way]["wire_bytes"] < link[way]["bytes"]
        assert admin.metric("tidegate_link_bytes_total", direction=way) >= 4 * SIZE
    assert admin.output("status").count(backend["name"]) >= 2
    assert admin.status()["warnings"] == []

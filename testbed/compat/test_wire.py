"""Requests that tritonclient cannot make: other encodings, and malformed ones."""

import gzip
import json
import zlib

import pytest

from harness.load import CheckedLoad
from harness.messages import first_output, floats, grpc_request, json_request
from harness.rpc import outcome
from harness.web import fetch
from support import ROW, row_sum

HEADER_LENGTH = "Inference-Header-Content-Length"
INFER = "/v2/models/sleeper/infer"
JSON = json_request(ROW)
RAW = ROW["INPUT"].tobytes()
TENSOR = {"name": "INPUT", "datatype": "FP32", "shape": [1, 4]}
BINARY = json.dumps({"inputs": [{**TENSOR, "parameters": {"binary_data_size": 16}}]}).encode()
BINARY_HEADERS = {HEADER_LENGTH: str(len(BINARY))}


def essence(reply):
    kept = ("content-type", "content-encoding", HEADER_LENGTH.lower())
    return reply.status, [reply.headers.get(name) for name in kept], reply.body


def send_bytes(rpc, message, method="ModelInfer"):
    call = rpc.channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
    return outcome(call.future(message, timeout=60))


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(RAW, {HEADER_LENGTH: "0"}, id="raw-binary"),
        pytest.param(
            gzip.compress(RAW), {HEADER_LENGTH: "0", "Content-Encoding": "gzip"}, id="raw-gzip"
        ),
        pytest.param(BINARY + RAW, BINARY_HEADERS, id="binary-in-json-out"),
        pytest.param(
            zlib.compress(BINARY + RAW),
            {**BINARY_HEADERS, "Content-Encoding": "deflate"},
            id="binary-deflate",
        ),
        pytest.param(JSON, {HEADER_LENGTH: str(len(JSON))}, id="all-header"),
        pytest.param(JSON, {"Content-Encoding": "identity"}, id="identity"),
        pytest.param(JSON, {"Accept-Encoding": "gzip;q=0.1, deflate"}, id="accept-encoding"),
        pytest.param([JSON[:7], JSON[7:30], JSON[30:]], {}, id="chunked"),
        pytest.param(
            json.dumps(
                {"inputs": [{"data": [[1, 2, 3, 4]], **TENSOR}], "id": '\u00e9"'}, indent=2
            ).encode(),
            {},
            id="nested-data-first",
        ),
    ],
)
def test_http_replies_arrive_byte_for_byte(site, body, headers):
    ours, real = site.ask_http("sleeper", "POST", INFER, body, headers)
    assert real.status == 200
    assert essence(ours) == essence(real)


def test_typed_contents(site):
    request = grpc_request("affine", floats([[0, 0]]))
    request.ClearField("raw_input_contents")
    request.inputs[0].contents.fp32_contents.extend([3, 4])
    ours, real = site.ask_grpc("affine", lambda rpc: rpc.infer(request))
    assert ours == real
    assert first_output(ours.reply) == [8, 10]


def test_the_last_of_repeated_protobuf_fields_wins(site):
    message = (
        grpc_request("nope", ROW).SerializeToString()
        + grpc_request("other", {}).SerializeToString()
    )
    ours, real = site.ask_grpc("other", lambda rpc: send_bytes(rpc, message))
    assert real.code == "OK"
    assert ours == real


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(b"{}", {}, id="no-inputs"),
        pytest.param(b'{"inputs": [{}]}', {}, id="empty-input"),
        pytest.param(
            json.dumps({"inputs": [{**TENSOR, "data": [1]}]}).encode(), {}, id="too-little-data"
        ),
        pytest.param(BINARY + RAW[:8], BINARY_HEADERS, id="binary-short"),
        pytest.param(BINARY + RAW + RAW, BINARY_HEADERS, id="binary-long"),
        pytest.param(RAW[:7], {HEADER_LENGTH: "0"}, id="raw-short"),
        pytest.param(JSON, {HEADER_LENGTH: "99999"}, id="header-too-long"),
        pytest.param(JSON, {HEADER_LENGTH: "-1"}, id="header-negative"),
        pytest.param(JSON, {"Content-Encoding": "br"}, id="unknown-encoding"),
        pytest.param(json_request(ROW, timeout="soon"), {}, id="timeout-type"),
        pytest.param(json_request(ROW, triton_secret=True), {}, id="reserved-parameter"),
    ],
)
def test_bad_http_requests_get_tritons_error(site, body, headers):
    ours, real = site.ask_http("sleeper", "POST", INFER, body, headers)
    assert real.status != 200
    assert (ours.status, ours.json()) == (real.status, real.json())


# Triton answers these with its JSON library's words, or takes them for a raw tensor.
UNREADABLE = {
    "empty": (b"", {}),
    "not-json": (b"{bad", {}),
    "cut-off": (JSON[:-5], {}),
    "trailing": (JSON + b"x", {}),
    "header-cuts-json": (JSON, {HEADER_LENGTH: "5"}),
    "header-not-a-number": (JSON, {HEADER_LENGTH: "abc"}),
    "not-gzip": (JSON, {"Content-Encoding": "gzip"}),
    "gzip-cut-off": (gzip.compress(JSON)[:-20], {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_unreadable_http_requests_get_an_error(site, case):
    ours, real = site.ask_http("sleeper", "POST", INFER, *UNREADABLE[case])
    assert ours.status in (400, real.status)
    assert len(ours.json()["error"].split()) > 2


@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata"])
@pytest.mark.parametrize(
    "message", [b"\x0a\x7fab", b"\x0a\x02\xff\xfe"], ids=["cut-off", "not-utf8"]
)
def test_malformed_protobuf_gets_tritons_error(site, method, message):
    ours, real = site.ask_grpc("", lambda rpc: send_bytes(rpc, message, method))
    assert real.code == "INTERNAL"
    assert ours == real


def test_an_unknown_method_is_unimplemented(site, lab):
    assert send_bytes(lab.rpc(site.gateway.address), b"", "Nope").code == "UNIMPLEMENTED"


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(
            lambda r: r.raw_input_contents.append(r.raw_input_contents.pop()[:4]), id="byte-size"
        ),
        pytest.param(lambda r: r.ClearField("raw_input_contents"), id="no-contents"),
        pytest.param(lambda r: r.inputs[0].contents.fp32_contents.append(1), id="typed-and-raw"),
        pytest.param(lambda r: r.inputs[0].ClearField("shape"), id="no-shape"),
        pytest.param(lambda r: r.inputs[0].shape.__setitem__(1, -1), id="negative-dimension"),
        pytest.param(lambda r: r.inputs[0].shape.__setitem__(0, 2**31 - 1), id="absurd-batch"),
        pytest.param(
            lambda r: setattr(r.parameters["timeout"], "string_param", "soon"), id="timeout-type"
        ),
        pytest.param(lambda r: setattr(r.parameters["priority"], "int64_param", -1), id="priority"),
    ],
)
def test_bad_grpc_requests_get_tritons_error(site, spoil):
    request = grpc_request("affine", ROW)
    spoil(request)
    ours, real = site.ask_grpc("affine", lambda rpc: rpc.infer(request))
    assert real.code == "INVALID_ARGUMENT"
    assert ours == real


def test_malformed_requests_disturb_no_other(site, lab):
    rpc, gate = lab.rpc(site.gateway.address), lab.gate()
    with CheckedLoad(site.gateway.address, "sleeper", row_sum) as load:
        for body, headers in UNREADABLE.values():
            assert fetch(site.gateway.address.http, "POST", INFER, body, headers).status != 200
            load.advance(20)
    assert load.failures == []

    same_connection = rpc.submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()
    assert send_bytes(rpc, b"\x0a\x7fab").code == "INTERNAL"
    gate.open()
    assert first_output(same_connection.result()) == [10]


@pytest.mark.parametrize(("size", "status"), [(60_000, 200), (100_000, 431)])
@pytest.mark.parametrize("count", [1, 20])
def test_http_headers_are_limited_to_64_kib(site, size, status, count):
    headers = {f"x-padding-{number}": "x" * (size // count) for number in range(count)}
    # How much one read brings in varies, and must not matter.
    for _ in range(10):
        reply = fetch(site.gateway.address.http, "GET", "/v2/health/live", headers=headers)
        assert reply.status == status

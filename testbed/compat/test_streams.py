"""ModelStreamInfer and the generate routes."""

import http.client
import json
import queue

import pytest
import tritonclient.grpc

from harness.messages import first_output, floats, grpc_request, texts
from harness.rpc import Stream
from support import ROW

EMPTY_FINAL = {"triton_enable_empty_final_response": True}


def ask(model, request_id="", inputs=ROW, version="", **parameters):
    return grpc_request(model, inputs, version, request_id, **parameters)


def say(text, request_id="w", **parameters):
    return ask("words", request_id, texts(text), **parameters)


def words_of(messages):
    return [first_output(message.infer_response)[0] for message in messages]


# For each script: a model that shows which server to compare with, and the messages.
SCRIPTS = {
    "nothing": ("affine", []),
    "one-message": ("affine", [ask("affine", "a")]),
    "no-ids": ("affine", [ask("affine"), ask("sleeper"), ask("affine", version="1")]),
    "equal-ids": ("affine", [ask("affine", "x", floats([[n]])) for n in range(20)]),
    "slow-before-fast": (
        "affine",
        [ask("sleeper", "slow", sleep_ms=200), ask("affine", "fast"), ask("nope", "refused")],
    ),
    "errors-in-band": (
        "affine",
        [
            ask("nope", "unknown-model"),
            ask("affine", "fine"),
            ask("affine", "unknown-version", version="7"),
            ask("affine", "bad-version", version="x"),
            ask("gone", "unloaded"),
            ask("affine", "bad-input", floats([[1]] * 9)),
            ask("affine", "", floats([[[1]]])),
            ask("picky", "model-error", floats([[-1]])),
            ask("affine", "still-open"),
        ],
    ),
    "ensemble": ("twice", [ask("twice", "e")]),
    "final-asked-of-ordinary-model": ("affine", [ask("affine", "a", **EMPTY_FINAL)]),
    "decoupled": ("words", [say("one two three")]),
    "decoupled-without-id": ("words", [say("one two", "")]),
    "decoupled-with-final": ("words", [say("one two", **EMPTY_FINAL)]),
    "decoupled-final-declined": ("words", [say("one", triton_enable_empty_final_response=False)]),
    "decoupled-silent": ("words", [say("")]),
    "decoupled-silent-with-final": ("words", [say("", **EMPTY_FINAL)]),
    "decoupled-error": ("words", [say("one FAIL")]),
    "decoupled-bad-input": ("words", [ask("words", "w")]),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_stream_gives_tritons_messages(site, script):
    model, requests = SCRIPTS[script]
    ours, real = site.ask_grpc(model, lambda rpc: rpc.stream(requests))
    assert real.code == "OK"
    # Replies without outputs echo the request's version, which the gateway always fills in.
    for message, expected in zip(ours.reply, real.reply, strict=True):
        response = expected.infer_response
        if response.model_name and not response.outputs:
            assert message.infer_response.model_version == "1"
            response.model_version = "1"
    assert ours == real


@pytest.mark.parametrize(
    ("culprit", "ends_it"),
    [
        (ask("picky", "b", floats([[-1]])), True),
        (ask("words", "b", texts("FAIL")), True),
        (ask("words", "b", texts("one FAIL")), True),
        (ask("nope", "b"), False),
    ],
    ids=["ordinary", "decoupled", "decoupled-later", "admission"],
)
def test_the_triton_grpc_error_header(site, lab, culprit, ends_it):
    """Triton is not asked with the header, since about one such error in forty kills it."""
    rpc = lab.rpc(site.gateway.address)
    *before, error = rpc.stream([culprit]).reply
    expected = ("INTERNAL", error.error_message, before) if ends_it else ("OK", "", [error])
    for _ in range(50):
        stream = Stream(rpc, headers=[("triton_grpc_error", "true")])
        stream.send(culprit)
        ended = stream.finish()
        assert (ended.code, ended.text, list(ended.reply)) == expected


def test_one_stream_uses_both_servers_and_keeps_its_order(site, lab):
    servers = (site.first, site.second)
    before = [server.successes("sleeper") for server in servers]
    names = ["sleeper", "picky", "sleeper", "other"] * 50
    requests = [ask(name, str(n), floats([[n, 0, 0, 0]])) for n, name in enumerate(names)]
    result = lab.rpc(site.gateway.address).stream(requests)

    formula = {"sleeper": (1, 0), "picky": (2, 1), "other": (2, 3)}
    expected = [(str(n), formula[name][0] * n + formula[name][1]) for n, name in enumerate(names)]
    replies = [message.infer_response for message in result.reply]
    assert result.code == "OK"
    assert [(reply.id, first_output(reply)[0]) for reply in replies] == expected
    for server, earlier in zip(servers, before, strict=True):
        assert server.successes("sleeper") > earlier


def test_decoupled_replies_flow_as_they_come_and_interleave(site, lab):
    gate, stream = lab.gate(), Stream(lab.rpc(site.gateway.address))
    stream.send(say("early WAIT late", "slow", **gate.parameters))
    assert words_of([stream.receive()]) == ["early"]
    stream.send(say("between", "quick"))
    assert words_of([stream.receive()]) == ["between"]
    stream.send(ask("affine", "ordinary"))
    assert stream.receive().infer_response.id == "ordinary"
    gate.open()
    assert words_of(stream.finish().reply) == ["late"]


def test_a_decoupled_reply_overtakes_an_earlier_ordinary_one(site, lab):
    gate, stream = lab.gate(), Stream(lab.rpc(site.gateway.address))
    stream.send(ask("sleeper", "held", **gate.parameters))
    stream.send(say("ahead"))
    assert words_of([stream.receive()]) == ["ahead"]
    gate.open()
    assert [message.infer_response.id for message in stream.finish().reply] == ["held"]


def test_tritonclients_own_streaming(site):
    results = queue.SimpleQueue()
    text = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
    text.set_data_from_numpy(texts("high tide")["text_input"])
    with tritonclient.grpc.InferenceServerClient(site.gateway.address.grpc) as client:
        client.start_stream(
            lambda result, error: results.put(error or result), compression_algorithm="gzip"
        )
        client.async_stream_infer("words", [text], enable_empty_final_response=True)
        replies = [results.get(timeout=60).get_response() for _ in range(3)]
    assert [first_output(reply) for reply in replies[:2]] == [["high"], ["tide"]]
    finals = [reply.parameters["triton_final_response"].bool_param for reply in replies]
    assert finals == [False, False, True]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("text", {"text_input": "abc"}),
        ("text", {"id": "r", "text_input": "abc", "parameters": {"temperature": 0}}),
        ("text", {}),
        ("affine", {"INPUT": [1, 2]}),
        ("affine/versions/1", {"INPUT": [1, 2]}),
        ("words", {"text_input": "one"}),
        ("words", {"text_input": "one two"}),
        ("words", {"text_input": ""}),
        ("words", {"text_input": "one FAIL"}),
        ("words", {"text_input": "FAIL"}),
    ],
    ids=str,
)
def test_generate_gives_tritons_reply(site, route, model, body):
    replies = site.ask_http(model, "POST", f"/v2/models/{model}/{route}", json.dumps(body).encode())
    ours, real = ((reply.status, reply.headers["content-type"], reply.body) for reply in replies)
    assert ours == real


def test_generate_stream_is_not_buffered(site, lab):
    gate = lab.gate()
    connection = http.client.HTTPConnection(site.gateway.address.http, timeout=60)
    lab.callback(connection.close)
    body = json.dumps({"text_input": "early WAIT late", "parameters": gate.parameters})
    connection.request("POST", "/v2/models/words/generate_stream", body)
    events = connection.getresponse()
    assert b'"early"' in events.readline()
    gate.open()
    assert b'"late"' in events.read()

"""Structured logs, and traces as a collector and a real server receive them."""

import json
import secrets
import signal
import time
from datetime import datetime

import pytest

from harness import models
from harness.client import TRANSPORTS
from harness.collector import Collector
from harness.gateway import ANY_PORTS, one_pool
from harness.messages import first_output, floats, grpc_request, json_request, texts
from harness.pki import Authority
from harness.rpc import Rpc
from harness.waiting import PATIENCE, wait_until
from harness.web import fetch
from harness.witness import FORWARD_HEADERS, witness_model

CALLER = "00f067aa0ba902b7"
ROW, WORD = floats([[1, 2, 3, 4]]), texts("word")
SLEEP = 0.05


@pytest.fixture(scope="module")
def server(module_lab):
    sleeper = models.sleeper(fixed_ms=1000 * SLEEP)
    picky = models.affine("picky", on_negative="error")
    return module_lab.triton(witness_model(), sleeper, picky, flags=FORWARD_HEADERS)


@pytest.fixture(scope="module")
def collector(module_lab):
    return module_lab.enter_context(Collector())


@pytest.fixture(scope="module")
def gateway(module_lab, server, collector):
    """It traces only the requests that ask for it."""
    return module_lab.front(
        server,
        telemetry={"otlp": collector.url, "sample": 0},
        endpoints={"main": {**ANY_PORTS, "tenant": "cms"}},
        tenants={"cms": {}},
    )


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{CALLER}-{flags}"


def infer(gateway, transport, model, inputs, traceparent=None):
    """The first output, or None after an error."""
    headers = {"traceparent": traceparent} if traceparent else {}
    if transport == "http":
        path = f"/v2/models/{model}/infer"
        reply = fetch(gateway.address.http, "POST", path, json_request(inputs), headers)
        return reply.json()["outputs"][0]["data"] if reply.status == 200 else None
    request, metadata = grpc_request(model, inputs), list(headers.items())
    with Rpc(gateway.address.grpc) as rpc:
        if transport == "stream":
            (message,) = rpc.stream([request], metadata).reply
            return None if message.error_message else first_output(message.infer_response)
        call = rpc.stub.ModelInfer.future(request, timeout=PATIENCE, metadata=metadata)
        return None if call.exception() else first_output(call.result())


def at_server(gateway, transport, traceparent=None):
    (seen,) = infer(gateway, transport, "witness", WORD, traceparent)
    headers = json.loads(json.loads(seen)["parameters"])
    return next((value for name, value in headers.items() if name.lower() == "traceparent"), None)


def flush(gateway, collector):
    """Returns once the spans of all earlier requests have arrived."""
    trace_id, header = new_trace()
    at_server(gateway, "http", header)
    collector.await_trace(trace_id)
    return trace_id


def test_json_logs_have_one_object_on_each_line(lab):
    server = lab.triton(models.affine())
    gateway = lab.gateway(one_pool(server.address), flags=["--log-format", "json"])
    server.kill()
    wait_until(lambda: not gateway.is_up(server.address), "the loss to be noticed")
    gateway.configure(b'not = "valid\n\x1b[31m')
    failures = "tidegate_config_reloads_total"
    wait_until(lambda: gateway.metric(failures, result="failed"), "the reload to fail")
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0

    entries = [json.loads(line) for line in gateway.log().splitlines()]
    for entry in entries:
        assert abs(datetime.fromisoformat(entry["timestamp"]).timestamp() - time.time()) < 600
        assert entry["message"]
    assert {"info", "warn"} <= {entry["level"].lower() for entry in entries}
    assert any(server.address.grpc in entry.values() for entry in entries)


def test_logs_are_text_by_default(gateway):
    assert not gateway.log().startswith("{")


def test_a_request_has_spans_for_the_queue_and_the_backend(gateway, server, collector):
    traces = {transport: new_trace() for transport in ("grpc", "http")}
    before = time.time()
    for transport, (_, header) in traces.items():
        assert infer(gateway, transport, "sleeper", ROW, header) == [10]
    for transport, (trace_id, _) in traces.items():
        spans = collector.await_trace(trace_id)
        assert set(spans) == {"infer sleeper", "queue", "backend"}
        whole, queue, backend = spans["infer sleeper"], spans["queue"], spans["backend"]
        assert len({span.span_id for span in spans.values()} - {CALLER}) == 3
        assert (whole.parent_id, whole.failed) == (CALLER, False)
        assert queue.parent_id == backend.parent_id == whole.span_id
        assert whole.start <= queue.start <= queue.end <= backend.start <= backend.end <= whole.end
        assert before - 0.1 < whole.start < whole.end < time.time() + 0.1
        assert backend.end - backend.start >= SLEEP
        assert whole.resource["service.name"] == "tidegate"
        assert whole.attributes == {
            "tidegate.tenant": "cms",
            "tidegate.model": "sleeper",
            "tidegate.version": "1",
            "tidegate.protocol": transport,
            "tidegate.tries": 1,
            "tidegate.outcome": "ok",
        }
        assert backend.attributes["tidegate.pool"] == "main"
        assert server.address.grpc.startswith(backend.attributes["server.address"])
    assert {(x.path, x.content_type) for x in collector.exports} == {
        ("/v1/traces", "application/json")
    }


def test_the_server_gets_the_backend_span_as_its_parent(gateway, collector):
    traces = {transport: new_trace() for transport in ("grpc", "http")}
    seen = {trace: at_server(gateway, via, header) for via, (trace, header) in traces.items()}
    for trace_id, header in seen.items():
        assert header == f"00-{trace_id}-{collector.await_trace(trace_id)['backend'].span_id}-01"


def test_a_stream_passes_its_header_on_unchanged(gateway):
    _, header = new_trace()
    assert at_server(gateway, "stream", header) == header


def test_only_a_valid_header_that_asks_for_a_trace_gets_one(gateway, collector):
    flush(gateway, collector)
    known = {span.trace_id for span in collector.spans()}
    headers = [
        None,
        new_trace(flags="00")[1],
        f"00-{'0' * 32}-{CALLER}-01",
        f"00-{secrets.token_hex(16)}-{'0' * 16}-01",
        f"ff-{secrets.token_hex(16)}-{CALLER}-01",
        f"00-{'z' * 32}-{CALLER}-01",
        f"00-abc-{CALLER}-01",
        "nonsense",
    ]
    for header in headers:
        for transport in ("grpc", "http"):
            assert at_server(gateway, transport, header) == header
    last = flush(gateway, collector)
    assert {span.trace_id for span in collector.spans()} - known == {last}


def test_a_failure_is_marked(gateway, collector):
    trace_id, header = new_trace()
    assert infer(gateway, "grpc", "picky", floats([[-1]]), header) is None
    whole = collector.await_trace(trace_id)["infer picky"]
    assert (whole.failed, whole.attributes["tidegate.outcome"]) == (True, "error")


def test_the_queue_span_says_why_a_request_waited(lab, server, collector):
    gateway = lab.front(
        server,
        telemetry={"otlp": collector.url},
        endpoints={"main": {**ANY_PORTS, "tenant": "scan"}},
        tenants={"scan": {"cap": 0.25}},
    )
    traces = dict(new_trace() for _ in range(8))
    for header in traces.values():
        infer(gateway, "http", "sleeper", ROW, header)
    queues = [collector.await_trace(trace_id)["queue"] for trace_id in traces]
    longest = max(queues, key=lambda span: span.end - span.start)
    assert longest.attributes["tidegate.waited_for"] == "cap"


def test_sampled_requests_start_traces_and_reach_a_collector_over_tls(lab, server):
    authority = Authority(lab.path("authority"), "/CN=Example CA")
    collector = lab.enter_context(Collector(authority.issue("/CN=collector")))
    telemetry = {
        "otlp": f"{collector.url}/own/path",
        "ca": authority.certificate,
        "sample": 1,
        "service_name": "sonic",
    }
    gateway = lab.front(server, telemetry=telemetry)
    headers = [at_server(gateway, transport) for transport in ("grpc", "http")]
    traces = {header.split("-")[1] for header in headers}
    assert len(traces) == 2
    for trace_id in traces:
        whole = collector.await_trace(trace_id)["infer witness"]
        assert (whole.parent_id, whole.resource["service.name"]) == ("", "sonic")
    assert {export.path for export in collector.exports} == {"/own/path"}


def test_a_failing_collector_costs_only_spans(lab, server):
    collector = lab.enter_context(Collector())
    collector.status = 503
    gateway = lab.front(server, telemetry={"otlp": collector.url, "sample": 1})
    assert infer(gateway, "http", "sleeper", ROW) == [10]
    wait_until(lambda: gateway.metric("tidegate_trace_dropped_total"), "the drop to be counted")
    collector.status = 200
    flush(gateway, collector)


def test_the_last_spans_are_sent_before_a_stop(lab, server, collector):
    gateway = lab.front(server, telemetry={"otlp": collector.url})
    trace_id, header = new_trace()
    at_server(gateway, "http", header)
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0
    assert trace_id in {span.trace_id for span in collector.spans()}


def test_tracing_is_off_by_default(lab, server):
    gateway = lab.front(server)
    for transport in TRANSPORTS:
        _, header = new_trace()
        assert at_server(gateway, transport, header) == header
        assert at_server(gateway, transport) is None

"""Receives OpenTelemetry traces as OTLP/HTTP JSON, and reads them by the official schema."""

import base64
import json
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.credentials import KeyPair
from harness.waiting import wait_until
from harness.webserver import WebServer

# In bytes. OTLP writes these in hex, where protobuf's own JSON has base64.
ID_LENGTHS = {"traceId": 16, "spanId": 8, "parentSpanId": 8}


@dataclass(frozen=True)
class Export:
    path: str
    content_type: str
    body: bytes


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: float  # Unix seconds.
    end: float
    failed: bool
    attributes: dict[str, Any]
    resource: dict[str, Any]


class Collector(WebServer):
    """It answers with `status`, and keeps only what it accepted."""

    def __init__(self, tls: KeyPair | None = None) -> None:
        self.exports: list[Export] = []
        self.status = 200
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, status = (
                    self.rfile.read(int(self.headers["content-length"])),
                    collector.status,
                )
                if status == 200:
                    collector.exports.append(Export(self.path, self.headers["content-type"], body))
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.send_header("content-length", "2")
                self.end_headers()
                self.wfile.write(b"{}")

            def log_message(self, *_: object, **__: object) -> None:
                pass

        super().__init__(Handler, tls)

    def spans(self) -> list[Span]:
        """Raises if an export has a key or value that the schema lacks."""
        return [span for export in list(self.exports) for span in _read(export.body)]

    def await_trace(self, trace_id: str) -> dict[str, Span]:
        """Its spans by name."""
        return wait_until(
            lambda: {span.name: span for span in self.spans() if span.trace_id == trace_id},
            f"the trace {trace_id}",
        )


def _read(body: bytes) -> list[Span]:
    message = ExportTraceServiceRequest()
    json_format.ParseDict(json.loads(body, object_hook=_as_protobuf_json), message)
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.start_time_unix_nano / 1e9,
            span.end_time_unix_nano / 1e9,
            span.status.code == span.status.STATUS_CODE_ERROR,
            _attributes(span),
            _attributes(group.resource),
        )
        for group in message.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def _as_protobuf_json(table: dict[str, Any]) -> dict[str, Any]:
    """Also enforces where OTLP is stricter: keys in camel case, and enums as numbers."""
    for key, value in table.items():
        if "_" in key or (key in ("kind", "code") and not isinstance(value, int)):
            raise ValueError(f"OTLP does not allow {key}: {value!r}")
        if key in ID_LENGTHS and (value or key != "parentSpanId"):
            raw = bytes.fromhex(value)
            if len(raw) != ID_LENGTHS[key] or not any(raw):
                raise ValueError(f"{value!r} is not a valid {key}")
            table[key] = base64.b64encode(raw).decode()
    return table


def _attributes(owner: Any) -> dict[str, Any]:
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes
    }

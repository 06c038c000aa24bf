"""One way to run an inference, over any of the three transports."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import grpc

from harness import messages
from harness.address import Address
from harness.credentials import NOBODY, Credentials
from harness.messages import Inputs, Parameter
from harness.rpc import Rpc, Stream
from harness.waiting import PATIENCE
from harness.web import connection_to

Transport = Literal["grpc", "http", "stream"]
TRANSPORTS: tuple[Transport, ...] = ("grpc", "http", "stream")

# A stream's errors have no code.
IN_BAND = "IN_BAND"
CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}
STREAM_LIFETIME = 3600


@dataclass(frozen=True)
class Answer:
    code: str  # A gRPC code's name, also for HTTP, or IN_BAND.
    text: str = ""
    request_id: str = ""
    version: str = ""
    output: list[Any] = field(default_factory=list)  # The first output, flattened.


class Client:
    """Sends one request at a time on one connection. It never retries."""

    def __init__(
        self,
        address: Address,
        transport: Transport,
        timeout: float = PATIENCE,
        credentials: Credentials = NOBODY,
    ) -> None:
        self.transport = transport
        self._timeout = timeout
        self._headers = credentials.headers
        # Neither connects before it is used.
        self._rpc = Rpc(address.grpc, credentials)
        self._http = connection_to(address.http, credentials, timeout)
        self._stream = Stream(self._rpc, STREAM_LIFETIME) if transport == "stream" else None
        if transport == "http":
            # A connection that the server closed is then an error, not a silent reconnection.
            self._http.connect()
            self._http.auto_open = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rpc.channel.close()
        self._http.close()

    def infer(
        self,
        model: str,
        inputs: Inputs,
        version: str = "",
        request_id: str = "",
        **parameters: Parameter,
    ) -> Answer:
        if self.transport == "http":
            body = messages.json_request(inputs, request_id, **parameters)
            return self._post(f"{messages.model_path(model, version)}/infer", body)
        request = messages.grpc_request(model, inputs, version, request_id, **parameters)
        if self._stream is None:
            result = self._rpc.infer(request, self._timeout)
            return (
                _answer(result.reply) if result.code == "OK" else Answer(result.code, result.text)
            )
        self._stream.send(request)
        try:
            message = self._stream.receive()
        except grpc.RpcError as error:
            return Answer(error.code().name, error.details())
        if message.error_message:
            return Answer(IN_BAND, message.error_message, message.infer_response.id)
        return _answer(message.infer_response)

    def _post(self, path: str, body: bytes) -> Answer:
        self._http.request("POST", path, body, self._headers)
        response = self._http.getresponse()
        reply = json.loads(response.read())
        if response.status != 200:
            return Answer(CODES.get(response.status, str(response.status)), reply["error"])
        output = reply["outputs"][0]["data"]
        return Answer("OK", "", reply.get("id", ""), reply.get("model_version", ""), output)


def _answer(response: Any) -> Answer:
    return Answer("OK", "", response.id, response.model_version, messages.first_output(response))

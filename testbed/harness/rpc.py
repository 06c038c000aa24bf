"""Triton's gRPC service, with each call's result as a value that can be compared."""

import queue
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from harness.credentials import NOBODY, Credentials
from harness.waiting import PATIENCE

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Each channel gets a connection of its own, and no retry that could hide a failure.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Outcome:
    code: str  # The status code's name.
    text: str
    reply: Any  # None after an error. For a stream, the list of its messages.


def outcome(call: Any) -> Outcome:
    """Waits for a unary call that was started with `future`."""
    code = call.code().name
    return Outcome(code, call.details() or "", call.result() if code == "OK" else None)


class Rpc:
    """One connection."""

    def __init__(self, address: str, credentials: Credentials = NOBODY) -> None:
        self.headers = tuple(credentials.headers.items())
        if credentials.ca is None:
            self.channel = grpc.insecure_channel(address, OPTIONS)
        else:
            self.channel = grpc.secure_channel(address, credentials.for_grpc(), OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()

    def call(self, method: str, **fields: object) -> Outcome:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        call = getattr(self.stub, method)
        return outcome(call.future(request, timeout=PATIENCE, metadata=self.headers))

    def submit(self, request: Any, timeout: float = PATIENCE) -> Any:
        return self.stub.ModelInfer.future(request, timeout=timeout, metadata=self.headers)

    def infer(self, request: Any, timeout: float = PATIENCE) -> Outcome:
        return outcome(self.submit(request, timeout))

    def stream(self, requests: Iterable[Any], headers: Sequence[tuple[str, str]] = ()) -> Outcome:
        """Sends everything, half-closes, and reads to the end."""
        stream = Stream(self, headers=headers)
        for request in requests:
            stream.send(request)
        return stream.finish()


class Stream:
    """An open ModelStreamInfer call. The timeout covers its whole life."""

    def __init__(
        self, rpc: Rpc, timeout: float = PATIENCE, headers: Sequence[tuple[str, str]] = ()
    ) -> None:
        self._outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
        requests = iter(self._outgoing.get, None)
        metadata = (*rpc.headers, *headers)
        self._call = rpc.stub.ModelStreamInfer(requests, timeout=timeout, metadata=metadata)
        # Frees the thread in which grpc waits for the next request.
        self._call.add_done_callback(lambda _: self._outgoing.put(None))

    def send(self, request: Any) -> None:
        self._outgoing.put(request)

    def receive(self) -> Any:
        return next(self._call)

    def cancel(self) -> None:
        self._call.cancel()

    def finish(self) -> Outcome:
        """Half-closes, and returns the status with the messages that were not yet received."""
        self._outgoing.put(None)
        replies = []
        try:
            for reply in self._call:
                replies.append(reply)
        except grpc.RpcError as error:
            return Outcome(error.code().name, error.details(), replies)
        return Outcome("OK", "", replies)

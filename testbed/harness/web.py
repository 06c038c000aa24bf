"""One HTTP/1.1 exchange, with nothing added, decoded or retried on the way."""

import http.client
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.credentials import NOBODY, Credentials
from harness.waiting import PATIENCE


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]  # Names are in lower case.
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def connection_to(
    address: str, credentials: Credentials = NOBODY, timeout: float = PATIENCE
) -> http.client.HTTPConnection:
    """It connects when first used. The credentials' headers are for the caller to send."""
    if credentials.ca is None:
        return http.client.HTTPConnection(address, timeout=timeout)
    return http.client.HTTPSConnection(address, timeout=timeout, context=credentials.for_http())


def fetch(
    address: str,
    method: str,
    path: str,
    body: bytes | Iterable[bytes] | None = None,
    headers: Mapping[str, str] | None = None,
    credentials: Credentials = NOBODY,
) -> Reply:
    """A body that is an iterator goes out in chunks."""
    connection = connection_to(address, credentials)
    try:
        connection.request(method, path, body, {**credentials.headers, **(headers or {})})
        reply = connection.getresponse()
        received = {name.lower(): value for name, value in reply.getheaders()}
        return Reply(reply.status, received, reply.read())
    finally:
        connection.close()


def answers(address: str, path: str) -> bool:
    """Whether a GET gives 200."""
    try:
        return fetch(address, "GET", path).status == 200
    except (OSError, http.client.HTTPException):
        return False

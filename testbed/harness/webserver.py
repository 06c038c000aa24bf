"""An HTTP server inside the test's own process."""

import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from harness.address import HOST
from harness.credentials import KeyPair

# How soon it notices that it should stop.
POLL_SECONDS = 0.02


class WebServer:
    """Serves on a free loopback port for the length of a `with` block. `url` ends in `path`."""

    def __init__(
        self,
        handler: Callable[..., BaseHTTPRequestHandler],
        tls: KeyPair | None = None,
        path: str = "",
    ) -> None:
        self._server = ThreadingHTTPServer((HOST, 0), handler)
        if tls is not None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self._server.server_port}{path}"

    def __enter__(self) -> Self:
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=[POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

"""A TCP relay that counts bytes, so that a figure need not rest on the gateway's own count."""

import contextlib
import socket
import threading
from typing import Self

from harness.address import HOST, split


class Tap:
    """`sent` went to `target`, and `received` came from it. Neither has TCP's own headers."""

    def __init__(self, target: str) -> None:
        self.sent = self.received = 0
        self._target, self._lock = split(target), threading.Lock()
        self._listener = socket.create_server((HOST, 0))
        self._sockets = [self._listener]
        self.address = f"{HOST}:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self._sockets += near, far
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket, is_outward: bool) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                with self._lock:
                    if is_outward:
                        self.sent += len(data)
                    else:
                        self.received += len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

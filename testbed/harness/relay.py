"""A TCP relay. It counts bytes, and gives a source address to gRPC, which cannot choose one."""

import contextlib
import ipaddress
import socket
import struct
import threading
from collections.abc import Callable
from typing import Self

from harness.address import HOST, split


class Relay:
    """Connects on to `target` from the loopback address `source`, and sends `preamble` first.

    `edit` may change each piece that the target sends back. `sent` counts the bytes that went to
    the target, and `received` those from it.
    """

    def __init__(
        self,
        target: str,
        source: str = HOST,
        preamble: bytes = b"",
        port: int = 0,
        edit: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._target, self._source, self._preamble = split(target), source, preamble
        self._edit, self._lock = edit, threading.Lock()
        self.sent = self.received = 0
        self._listener = socket.create_server((HOST, port))
        self._sockets = [self._listener]
        self.address = f"{HOST}:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            _shut(each)
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                try:
                    far = socket.create_connection(self._target, source_address=(self._source, 0))
                except ConnectionError:
                    near.close()
                    continue
                self._sockets.append(far)
                far.sendall(self._preamble)
                for ends in ((near, far, self._count_sent), (far, near, self._count_received)):
                    threading.Thread(target=_copy, args=ends, daemon=True).start()

    def _count_sent(self, data: bytes) -> bytes:
        with self._lock:
            self.sent += len(data)
        return data

    def _count_received(self, data: bytes) -> bytes:
        with self._lock:
            self.received += len(data)
        return self._edit(data)


def _copy(source: socket.socket, sink: socket.socket, edit: Callable[[bytes], bytes]) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(edit(data))
    _shut(sink, socket.SHUT_WR)


def _shut(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def proxy_header(version: int, caller: str) -> bytes:
    """What a load balancer says first about a connection from `caller`."""
    source = ipaddress.ip_address(caller)
    target = ipaddress.ip_address(HOST if source.version == 4 else "::1")
    if version == 1:
        return f"PROXY TCP{source.version} {source} {target} 40000 8001\r\n".encode()
    # Cloud balancers add fields of their own after the addresses; type 4 is padding.
    body = source.packed + target.packed + struct.pack("!HH", 40000, 8001) + b"\x04\x00\x01\x00"
    family = 0x11 if source.version == 4 else 0x21
    return b"\r\n\r\n\0\r\nQUIT\n" + struct.pack("!BBH", 0x21, family, len(body)) + body

"""Clients that stop halfway, as a frozen job does. Client libraries cannot be made to."""

import socket
import struct

from harness.address import split

PATIENCE = 20

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
ACK, END_STREAM, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE = 4
DEFAULT_WINDOW, MAX_FRAME, STREAM = 65_535, 16_384, 1
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEAD = struct.Struct(">3sBBI")  # The length, kind, flags and stream.


def connect(address: str) -> socket.socket:
    """With small buffers and Ethernet's segments. Loopback's own would absorb a whole reply."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(PATIENCE)
    connection.connect(split(address))
    return connection


def post(connection: socket.socket, path: str, header: bytes, tensors: bytes, length: int) -> None:
    """Declares a body of `length` bytes, sends what it is given, and reads nothing."""
    lines = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {length}"]
    if header:
        lines.append(f"inference-header-content-length: {len(header)}")
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + header)
    connection.sendall(tensors)


def grpc_prefix(length: int, compressed: bool = False) -> bytes:
    return struct.pack(">BI", compressed, length)


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return FRAME_HEAD.pack(len(payload).to_bytes(3), kind, flags, stream) + payload


class GrpcCall:
    """One ModelInfer call. It reads only what it needs in order to send, and grants no window."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._initial_window = DEFAULT_WINDOW
        self._windows = {0: DEFAULT_WINDOW, STREAM: DEFAULT_WINDOW}
        connection.sendall(PREFACE)
        self._write(SETTINGS, 0, 0, b"")
        self._read_frame()  # A server's first frame is its settings.
        headers = {
            b":method": b"POST",
            b":scheme": b"http",
            b":path": b"/inference.GRPCInferenceService/ModelInfer",
            b":authority": b"localhost",
            b"content-type": b"application/grpc",
            b"te": b"trailers",
        }
        # HPACK's plainest form: literal names and values, each under 127 bytes.
        block = b"".join(b"\0%c%s%c%s" % (len(k), k, len(v), v) for k, v in headers.items())
        self._write(HEADERS, END_HEADERS, STREAM, block)

    def send(self, body: bytes, end: bool) -> None:
        sent = 0
        while sent < len(body):
            size = min(len(body) - sent, MAX_FRAME, *self._windows.values())
            if size <= 0:
                self._read_frame()
                continue
            flags = END_STREAM if end and sent + size == len(body) else 0
            self._write(DATA, flags, STREAM, body[sent : sent + size])
            sent += size
            for stream in self._windows:
                self._windows[stream] -= size

    def _write(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        self._connection.sendall(frame(kind, flags, stream, payload))

    def _read_frame(self) -> None:
        length, kind, flags, stream = FRAME_HEAD.unpack(self._read(9))
        payload = self._read(int.from_bytes(length))
        if kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == SETTINGS and not flags & ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            window = settings.get(INITIAL_WINDOW_SIZE, self._initial_window)
            self._windows[STREAM] += window - self._initial_window
            self._initial_window = window
            self._write(SETTINGS, ACK, 0, b"")
        elif kind == PING and not flags & ACK:
            self._write(PING, ACK, 0, payload)
        elif kind in (HEADERS, RST_STREAM, GOAWAY):
            raise ConnectionError(f"the call was refused with frame type {kind}: {payload!r}")

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self._connection.recv(size - len(data))):
                raise ConnectionError("the connection was closed")
            data += chunk
        return data

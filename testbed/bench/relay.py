"""A TCP relay on loopback that delays each direction by half a round trip."""

import asyncio
import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from harness.address import HOST, Address, free_address, split
from harness.components import ROOT
from harness.process import Process


class Relay(Process):
    """`address` is the server's own, except that its gRPC port is far away."""

    def __init__(self, folder: Path, server: Address, round_trip_ms: float) -> None:
        self.address = replace(server, grpc=free_address().grpc)
        arguments = [split(self.address.grpc)[1], split(server.grpc)[1], round_trip_ms]
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        super().__init__(folder, command, {"PYTHONPATH": str(ROOT / "testbed")})

    def _await_start(self) -> None:
        self.wait_for(lambda: "listening" in self.output(), "the relay to listen")


async def _forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Reads ahead of the delay, so that it adds latency without limiting bandwidth."""
    loop = asyncio.get_running_loop()
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(maxsize=4096)

    async def receive() -> None:
        with contextlib.suppress(OSError):
            while chunk := await source.read(1 << 16):
                await in_flight.put((loop.time() + delay, chunk))
        await in_flight.put((loop.time() + delay, b""))

    receiver = asyncio.create_task(receive())
    with contextlib.suppress(OSError):
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - loop.time())
            if not chunk:
                break
            sink.write(chunk)
            await sink.drain()
    receiver.cancel()
    sink.close()


async def _serve(port: int, server_port: int, delay: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            server_reader, server_writer = await asyncio.open_connection(HOST, server_port)
            await asyncio.gather(
                _forward(reader, server_writer, delay), _forward(server_reader, writer, delay)
            )

    listener = await asyncio.start_server(connect, HOST, port)
    print("listening", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 2000))

"""The three loopback ports of a server or a gateway endpoint."""

import random
import socket
from dataclasses import dataclass

HOST = "127.0.0.1"

# A UDP socket on the same number claims a block against other runs of this harness, also while
# its server is down. The claims last as long as this process.
_claims: list[socket.socket] = []


@dataclass(frozen=True)
class Address:
    """Each field is `host:port`."""

    http: str
    grpc: str
    metrics: str


def free_address() -> Address:
    """Three free ports in Triton's order.

    They lie below the kernel's ephemeral range, so that no outgoing connection takes one while a
    server restarts.
    """
    for _ in range(200):
        first = random.SystemRandom().randrange(12_000, 32_000, 3)
        ports = range(first, first + 3)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((HOST, first))
            for port in ports:
                with socket.socket() as probe:
                    probe.bind((HOST, port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return Address(*(f"{HOST}:{port}" for port in ports))
    raise RuntimeError("found no three free ports in a row")


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)

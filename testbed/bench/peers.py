"""nginx, HAProxy and Envoy in front of the same servers, configured from templates/.

In a template, `${tls}` makes the rest of its line a comment unless the peer is to end TLS.
"""

import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import ClassVar

from harness.address import Address, free_address, split
from harness.components import MissingComponentError, binary
from harness.credentials import KeyPair
from harness.generators import Protocol
from harness.process import Process

TEMPLATES = Path(__file__).parent / "templates"


class Peer(Process):
    """Proxies gRPC and HTTP, each to the server with the fewest requests in flight."""

    name: ClassVar[str]
    template: ClassVar[str]
    version_flag: ClassVar[str]
    environment: ClassVar[Mapping[str, str]] = {}
    address: Address

    def __init__(
        self, folder: Path, flags: Sequence[str], values: Mapping[str, object], tls: KeyPair | None
    ) -> None:
        super().__init__(folder, [self.program(), *flags], self.environment)
        if tls:
            (folder / "host.pem").write_bytes(tls.certificate.read_bytes() + tls.key.read_bytes())
        template = Template((TEMPLATES / self.template).read_text())
        (folder / self.template).write_text(template.substitute(values, tls="" if tls else "# "))

    @classmethod
    def find(cls) -> str | None:
        # Debian keeps nginx and HAProxy outside an ordinary user's PATH.
        return shutil.which(cls.name.lower(), path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")

    @classmethod
    def program(cls) -> str:
        if (path := cls.find()) is None:
            raise MissingComponentError(f"this benchmark needs `{cls.name.lower()}` on PATH")
        return path

    @classmethod
    def version(cls) -> str:
        run = subprocess.run([cls.program(), cls.version_flag], capture_output=True, text=True)
        match = re.search(r"\d+\.\d+\.\d+", run.stdout + run.stderr)
        return match[0] if match else "unknown"

    def _await_start(self) -> None:
        ports = (self.address.grpc, self.address.http)
        self.wait_for(lambda: all(map(_accepts, ports)), f"{self.name} to listen")


class Nginx(Peer):
    name, template, version_flag = "nginx", "nginx.conf", "-v"
    environment: ClassVar[Mapping[str, str]] = {
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    }

    def __init__(
        self,
        folder: Path,
        backends: Sequence[Address],
        workers: int = 1,
        tls: KeyPair | None = None,
    ) -> None:
        self.address = free_address()
        values = {
            "workers": workers,
            "grpc": self.address.grpc,
            "http": self.address.http,
            "grpc_servers": " ".join(f"server {backend.grpc};" for backend in backends),
            "http_servers": " ".join(f"server {backend.http};" for backend in backends),
        }
        super().__init__(folder, ["-p", str(folder.resolve()), "-c", self.template], values, tls)


@dataclass(frozen=True)
class Tuning:
    """What an operator who knows each server's speed can tell HAProxy."""

    speeds: tuple[float, ...]
    maxconn: tuple[int, ...]
    balance: str = "leastconn"
    queue_timeout_ms: int = 3_600_000

    def __str__(self) -> str:
        return f"balance {self.balance}, maxconn {'/'.join(map(str, self.maxconn))}"

    def server_options(self, index: int) -> str:
        weight = max(1, round(256 * self.speeds[index] / max(self.speeds)))
        # `balance first` fills the lowest id first, so that must be the fastest server.
        rank = sorted(range(len(self.speeds)), key=lambda other: -self.speeds[other]).index(index)
        return f"id {rank + 1} weight {weight} maxconn {self.maxconn[index]} check"


class HAProxy(Peer):
    """It serves both protocols, but has one buffer size, which is the best for `protocol`."""

    name, template, version_flag = "HAProxy", "haproxy.cfg", "-v"

    def __init__(
        self,
        folder: Path,
        backends: Sequence[Address],
        workers: int = 1,
        tuning: Tuning | None = None,
        tls: KeyPair | None = None,
        protocol: Protocol = "grpc",
    ) -> None:
        def servers(addresses: Sequence[str]) -> str:
            return "\n    ".join(
                f"server s{index} {address} {tuning.server_options(index) if tuning else ''}"
                for index, address in enumerate(addresses)
            )

        self.address = free_address()
        values = {
            "workers": workers,
            "splices": int(protocol == "http" and not tls),
            "balance": (tuning or Tuning).balance,
            "queue_timeout_ms": (tuning or Tuning).queue_timeout_ms,
            "grpc": self.address.grpc,
            "http": self.address.http,
            "grpc_servers": servers([backend.grpc for backend in backends]),
            "http_servers": servers([backend.http for backend in backends]),
        }
        super().__init__(folder, ["-db", "-dMglobal,no-tag", "-f", self.template], values, tls)


class Envoy(Peer):
    """Its least-request compares two random servers by default, and all with `full_scan`."""

    name, template, version_flag = "Envoy", "envoy.yaml", "--version"

    def __init__(
        self,
        folder: Path,
        backends: Sequence[Address],
        workers: int = 1,
        full_scan: bool = True,
        tls: KeyPair | None = None,
    ) -> None:
        def servers(addresses: Sequence[str]) -> str:
            return json.dumps([{"endpoint": {"address": _socket(each)}} for each in addresses])

        self.address = free_address()
        values = {
            "selection": "FULL_SCAN" if full_scan else "N_CHOICES",
            "grpc": json.dumps(_socket(self.address.grpc)),
            "http": json.dumps(_socket(self.address.http)),
            "grpc_servers": servers([backend.grpc for backend in backends]),
            "http_servers": servers([backend.http for backend in backends]),
        }
        flags = ["-c", self.template, "--concurrency", str(workers), "--disable-hot-restart"]
        super().__init__(folder, [*flags, "--log-level", "warn"], values, tls)


class TcpRelay(Process):
    """`testbed relay`, which copies bytes to one server on one thread and reads none of them."""

    def __init__(self, folder: Path, server: Address) -> None:
        self.address = free_address()
        routes = [f"{self.address.grpc}={server.grpc}", f"{self.address.http}={server.http}"]
        super().__init__(folder, [binary("testbed"), "relay", *routes])

    def _await_start(self) -> None:
        self.wait_for(lambda: "listening" in self.output(), "the relay to listen")


def _socket(address: str) -> dict[str, object]:
    host, port = split(address)
    return {"socket_address": {"address": host, "port_value": port}}


def _accepts(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(split(address)) == 0

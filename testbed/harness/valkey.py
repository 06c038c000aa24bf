"""A real Valkey server, and the gateway replicas that share it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.address import HOST, free_address, split
from harness.admin import WITH_ADMIN_TOKEN
from harness.credentials import KeyPair
from harness.gateway import Gateway
from harness.lab import Lab
from harness.process import Process
from harness.programs import program
from harness.waiting import wait_until


class Valkey(Process):
    """It saves nothing, so a restart brings it back empty, on the same port."""

    def __init__(self, folder: Path, flags: Sequence[str] = (), tls: KeyPair | None = None) -> None:
        self.address = free_address().http
        port = str(split(self.address)[1])
        command: list[str | Path] = [program("valkey-server"), "--bind", HOST, "--save", ""]
        if tls is None:
            command += ["--port", port]
        else:
            command += ["--port", "0", "--tls-port", port, "--tls-auth-clients", "no"]
            command += ["--tls-cert-file", tls.certificate, "--tls-key-file", tls.key]
        super().__init__(folder, [*command, *flags])

    def _await_start(self) -> None:
        self.wait_for(lambda: "Ready to accept connections" in self.output(), "Valkey to listen")


def start_replicas(
    lab: Lab, valkey: Valkey, count: int, config: Mapping[str, Any]
) -> list[Gateway]:
    """Ready gateways that have the admin token and know of each other."""
    shared = {"valkey": valkey.address, "count": count, **config.get("replicas", {})}
    gateways = [
        lab.gateway({**config, "replicas": shared}, env=WITH_ADMIN_TOKEN) for _ in range(count)
    ]
    await_company(gateways)
    return gateways


def await_company(gateways: Sequence[Gateway]) -> None:
    """Waits until each reaches Valkey, and counts as many replicas as these are."""

    def has_company(gateway: Gateway) -> bool:
        linked = gateway.metric("tidegate_valkey_up") == 1
        return linked and gateway.metric("tidegate_replicas") == len(gateways)

    wait_until(lambda: all(map(has_company, gateways)), f"{len(gateways)} replicas to meet")

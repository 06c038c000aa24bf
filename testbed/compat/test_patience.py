"""Nothing times out a long inference or an idle client. The minute passes while other tests run."""

from types import SimpleNamespace

import pytest

from harness import models
from harness.client import TRANSPORTS
from harness.lab import Lab
from support import ROW

# Above 60 s, the most common hidden timeout.
LONG_MS = 62_000
GUARD = 240


@pytest.fixture(scope="session")
def minute(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("minute")) as lab:
        slow = models.sleeper("slow", fixed_ms=LONG_MS, max_batch_size=1, instances=3)
        servers = lab.tritons(2, slow, models.sleeper("quick"))
        # Windows must not make the three wait for each other.
        pools = {"main": {"backends": [server.address.grpc for server in servers], "window": 3}}
        gateway = lab.gateway({"pools": pools})
        idle = [lab.client(gateway.address, transport) for transport in TRANSPORTS]
        before = [client.infer("quick", ROW).output for client in idle]
        clients = [lab.client(gateway.address, transport, GUARD) for transport in TRANSPORTS]
        calls = [lab.background(client.infer, "slow", ROW) for client in clients]
        yield SimpleNamespace(
            servers=servers, gateway=gateway, idle=idle, before=before, calls=calls
        )


@pytest.mark.first
def test_long_inferences_start(minute):
    assert minute.before == [[10]] * 3
    assert not any(call.done() for call in minute.calls)


@pytest.mark.last
def test_a_healthy_long_inference_is_left_alone(minute):
    assert [call.result().output for call in minute.calls] == [[10]] * 3
    assert minute.gateway.metric("tidegate_backend_requests_total", model="slow") == 3
    assert minute.gateway.metric("tidegate_rescues_total") == 0
    assert all(minute.gateway.is_up(server.address) for server in minute.servers)


@pytest.mark.last
def test_idle_connections_stay_open(minute):
    assert [call.result().code for call in minute.calls] == ["OK"] * 3
    assert [client.infer("quick", ROW).output for client in minute.idle] == [[10]] * 3

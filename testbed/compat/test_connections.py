"""No tenant, and no stranger, can take the connections of others."""

import contextlib
import socket

import pytest

from harness.address import split
from harness.admin import OPERATOR
from harness.client import TRANSPORTS
from harness.messages import grpc_request
from harness.waiting import PATIENCE, wait_until
from harness.web import connection_to, fetch
from support import ROW
from tenancy import OTHER, SCAN, attempt, await_scan, beside_another, endpoints


def hold_connections(lab, gateway, credentials, tries):
    """Opens connections one by one, keeps those that are served, and returns their number."""
    held = 0
    for _ in range(tries):
        connection = connection_to(gateway.address.http)
        lab.callback(connection.close)
        # An address with too many refused connections still open has the next one just closed.
        with contextlib.suppress(ConnectionError):
            connection.request("GET", "/v2", headers=credentials.headers)
            reply = connection.getresponse()
            reply.read()
            assert reply.status in (200, 503)
            if reply.status == 200:
                held += 1
                continue
        connection.close()
    return held


def test_a_tenant_leaves_connections_for_others(site, lab):
    gateway, admin = beside_another(lab, site, {"limits": {"connections": 40}})
    wait_until(lambda: not gateway.metric("tidegate_connections"), "no connections")
    held = hold_connections(lab, gateway, SCAN, 50)
    assert 28 <= held <= 33
    await_scan(admin, connections=held)
    assert [attempt(gateway.address, each, OTHER) for each in TRANSPORTS] == ["OK"] * 3


def test_a_tenants_own_limit_on_connections(site, lab):
    gateway, _ = beside_another(lab, site, connections=2)
    first = lab.rpc(gateway.address, SCAN)
    assert first.call("ServerMetadata").code == "OK"
    assert hold_connections(lab, gateway, SCAN, 4) == 1
    assert lab.rpc(gateway.address, SCAN).call("ServerMetadata").code == "UNAVAILABLE"
    assert first.call("ServerMetadata").code == "OK"
    first.channel.close()
    wait_until(lambda: hold_connections(lab, gateway, SCAN, 1), "the freed connection")


def test_silent_connections_from_one_address_leave_room_for_others(site, lab):
    gateway, _ = beside_another(lab, site, {"limits": {"connections": 40}})
    target = split(gateway.address.http)
    for _ in range(50):
        lab.enter_context(socket.create_connection(target, PATIENCE, ("127.0.0.9", 0)))
    wait_until(lambda: gateway.metric("tidegate_connections_refused_total") >= 10, "refusals")
    assert [attempt(gateway.address, each, OTHER) for each in TRANSPORTS] == ["OK"] * 3


def test_a_generous_limit_of_its_own_still_leaves_room(site, lab):
    gateway, _ = beside_another(lab, site, {"limits": {"connections": 40}}, connections=1000)
    assert hold_connections(lab, gateway, SCAN, 50) <= 33
    assert [attempt(gateway.address, each, OTHER) for each in TRANSPORTS] == ["OK"] * 3


def test_a_refused_tenant_does_not_end_anothers_calls(site, lab):
    """A proxy may carry several tenants' calls on one connection."""
    gateway, _ = beside_another(lab, site, connections=1)
    assert hold_connections(lab, gateway, SCAN, 1) == 1
    shared, gate = lab.rpc(gateway.address, OTHER), lab.gate()
    call = shared.submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()
    shared.headers = tuple(SCAN.headers.items())
    assert shared.call("ServerMetadata").code == "UNAVAILABLE"

    # A connection that is refused later is closed later, so its end marks the time.
    later = connection_to(gateway.address.http)
    lab.callback(later.close)
    later.request("GET", "/v2", headers=SCAN.headers)
    while later.sock.recv(4096):
        pass
    gate.open()
    assert call.code().name == "OK"


@pytest.mark.parametrize("port", ["admin", "metrics"])
def test_strangers_cannot_fill_a_public_port(site, lab, port):
    public = {
        "admin": {"listen": "0.0.0.0:0"},
        "endpoints": endpoints(main={"metrics": "0.0.0.0:0"}),
    }
    gateway, _ = beside_another(lab, site, public)
    address, credentials = {
        "admin": (gateway.admin_address, OPERATOR),
        "metrics": (gateway.address.metrics, OTHER),
    }[port]
    for _ in range(100):
        lab.enter_context(socket.create_connection(split(address), PATIENCE, ("127.0.0.9", 0)))
    assert fetch(address, "GET", "/metrics", credentials=credentials).status == 200

"""Work over a cap waits, says why, and takes nothing from other tenants."""

import re
import socket

import pytest

from harness.address import split
from harness.client import TRANSPORTS
from harness.messages import floats, grpc_request
from harness.waiting import PATIENCE, wait_until
from harness.web import connection_to, fetch
from support import ROW
from tenancy import attempt, bearer, operated, two_pools, with_tokens

SCAN, OTHER = bearer("scan"), bearer("other")


def beside_another(lab, site, tables=None, **keys):
    """A gateway with the tenant `scan`, which has these keys, and the tenant `other`."""
    return operated(lab, site.first, tenants=with_tokens(scan=keys, other={}), **(tables or {}))


def await_scan(admin, **state):
    wait_until(lambda: state.items() <= admin.tenants()["scan"].items(), f"scan to have {state}")


def test_a_cap_of_zero_holds_work_until_it_is_lifted(site, lab):
    gateway, admin = beside_another(lab, site, cap=0)
    calls = [lab.background(attempt, gateway.address, each, SCAN) for each in TRANSPORTS]
    await_scan(admin, waiting=3, running=0, waiting_for="cap", connections=3)
    assert admin.metric("tidegate_tenant_capped", tenant="scan") == 1
    assert admin.metric("tidegate_tenant_waiting", tenant="scan") == 3
    assert re.search(r"^scan .*\bcap\b", admin.output("status"), re.M)

    assert [attempt(gateway.address, each, OTHER) for each in TRANSPORTS] == ["OK"] * 3
    assert not any(call.done() for call in calls)

    admin.output("tenant", "set", "scan", "--cap", "none")
    assert [call.result() for call in calls] == ["OK"] * 3
    await_scan(admin, waiting=0, waiting_for=None, cap=None)


def test_work_over_a_fractional_cap_starts_by_itself(site, lab):
    gateway, admin = beside_another(lab, site, cap=0.1)
    rpc = lab.rpc(gateway.address, SCAN)
    calls = [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(40)]
    await_scan(admin, waiting_for="cap")
    assert {call.code().name for call in calls} == {"OK"}


@pytest.mark.parametrize("deadline", ["grpc-timeout", *TRANSPORTS])
def test_a_missed_deadline_names_the_tenant_its_cap_and_its_use(site, lab, deadline):
    gateway, _ = beside_another(lab, site, cap=0)
    if deadline == "grpc-timeout":
        answer = lab.rpc(gateway.address, SCAN).infer(grpc_request("affine", ROW), timeout=1.5)
        assert answer.code == "DEADLINE_EXCEEDED"
    else:
        client = lab.client(gateway.address, deadline, credentials=SCAN)
        answer = client.infer("affine", ROW, timeout=100_000)
        assert answer.text.startswith("Request timeout expired")
    assert "tenant 'scan' is at its cap of 0 GPUs (using 0.00)" in answer.text


def test_an_exempt_pool_serves_a_paused_tenant(site, lab):
    pools = two_pools(site)
    pools["two"]["exempt_from_caps"] = True
    gateway, _ = beside_another(lab, site, {"pools": pools}, cap=0)
    before = site.first.successes("affine")
    assert {attempt(gateway.address, each, SCAN) for each in TRANSPORTS * 3} == {"OK"}
    assert site.first.successes("affine") == before


def test_an_opportunistic_tenant_waits_for_an_idle_server(site, lab):
    gateway, admin = beside_another(lab, site, opportunistic=True)
    gate = lab.gate()
    busy = lab.rpc(gateway.address, OTHER).submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()
    spare = lab.rpc(gateway.address, SCAN).submit(grpc_request("sleeper", ROW))
    await_scan(admin, waiting=1, waiting_for="spare_capacity")
    gate.open()
    assert (busy.code().name, spare.code().name) == ("OK", "OK")


def test_admission_turns_away_only_the_delayed_tenants_new_jobs(site, lab):
    tenants = with_tokens(scan={"cap": 0, "admit_below": "100ms"}, other={"admit_below": "100ms"})
    gateway, admin = operated(lab, site.first, tenants=tenants)
    scan, other = (lab.rpc(gateway.address, credentials) for credentials in (SCAN, OTHER))
    assert scan.call("RepositoryIndex").code == "OK"

    running = scan.submit(grpc_request("affine", ROW))
    wait_until(lambda: scan.call("RepositoryIndex").code == "UNAVAILABLE", "the delay to grow")
    index = fetch(gateway.address.http, "POST", "/v2/repository/index", credentials=SCAN)
    assert index.status == 503
    assert "scan" in index.json()["error"]
    assert scan.call("ModelMetadata", name="affine").code == "OK"
    assert other.call("RepositoryIndex").code == "OK"

    admin.change("scan", cap=None)
    assert running.code().name == "OK"
    wait_until(lambda: scan.call("RepositoryIndex").code == "OK", "new jobs to be admitted")


def test_guarantees_beyond_capacity_are_warned_of(site, lab):
    pools = {"main": {"backends": [{"grpc": site.first.address.grpc, "gpus": 2}]}}
    gateway, admin = beside_another(lab, site, {"pools": pools}, guarantee=1.5)
    assert (admin.status()["gpus"], admin.status()["warnings"]) == (2, [])

    admin.change("other", guarantee=1)
    (warning,) = wait_until(lambda: admin.status()["warnings"], "the warning")
    assert "guarantee" in warning
    assert warning in admin.output("status")
    gateway.wait_for(lambda: re.search("WARN.*guarantee", gateway.log()), "the logged warning")
    admin.output("tenant", "reset", "other")
    wait_until(lambda: not admin.status()["warnings"], "the warning to go")


def test_a_capped_tenant_leaves_memory_for_others(site, lab, transport):
    limits = {"message_size": "512KiB", "memory": "4MiB"}
    gateway, admin = beside_another(lab, site, {"limits": limits}, cap=0)
    large, count = floats([[1] * 32_768]), 48

    def send(credentials):
        return lab.client(gateway.address, transport, credentials=credentials).infer(
            "affine", large
        )

    def stuck():
        throttled = gateway.metric("tidegate_throttled_requests")
        return throttled > 0 and throttled + admin.tenants()["scan"]["waiting"] == count

    calls = [lab.background(send, SCAN) for _ in range(count)]
    wait_until(stuck, "the flood to fill its part of the budget")
    assert gateway.metric("tidegate_memory_used_bytes") < 3 * 2**20
    assert [send(OTHER).code for _ in range(3)] == ["OK"] * 3

    admin.change("scan", cap=None)
    assert {call.result().code for call in calls} == {"OK"}


def hold_connections(lab, gateway, credentials, tries):
    """Opens connections one by one, keeps those that are served, and returns their number."""
    statuses = []
    for _ in range(tries):
        connection = connection_to(gateway.address.http)
        lab.callback(connection.close)
        connection.request("GET", "/v2", headers=credentials.headers)
        reply = connection.getresponse()
        reply.read()
        statuses.append(reply.status)
    assert set(statuses) <= {200, 503}
    return statuses.count(200)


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

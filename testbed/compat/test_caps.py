"""Work over a cap waits, says why, and takes nothing from other tenants."""

import re

import pytest

from harness import models
from harness.client import TRANSPORTS
from harness.emulator import Emulator
from harness.gateway import one_pool
from harness.messages import floats, grpc_request, step
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import (
    OTHER,
    REFUSED,
    SCAN,
    attempt,
    await_scan,
    bearer,
    beside_another,
    operated,
    reload,
    two_pools,
    with_tokens,
)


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


@pytest.fixture(scope="module")
def impatient(module_lab):
    """A server whose model honours the `timeout` parameter."""
    return module_lab.triton(models.sleeper(queue_timeout_us=200_000_000))


@pytest.mark.parametrize("deadline", ["grpc-timeout", *TRANSPORTS])
def test_a_missed_deadline_names_the_tenant_its_cap_and_its_use(impatient, lab, deadline):
    gateway, _ = operated(lab, impatient, tenants=with_tokens(scan={"cap": 0}, other={}))
    if deadline == "grpc-timeout":
        answer = lab.rpc(gateway.address, SCAN).infer(grpc_request("sleeper", ROW), timeout=1.5)
        assert answer.code == "DEADLINE_EXCEEDED"
    else:
        client = lab.client(gateway.address, deadline, credentials=SCAN)
        answer = client.infer("sleeper", ROW, timeout=100_000)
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
        unread = throttled(gateway)
        return unread > 0 and unread + admin.tenants()["scan"]["waiting"] == count

    calls = [lab.background(send, SCAN) for _ in range(count)]
    wait_until(stuck, "the flood to fill its part of the budget")
    assert gateway.metric("tidegate_memory_used_bytes") < 3 * 2**20
    assert [send(OTHER).code for _ in range(3)] == ["OK"] * 3

    admin.change("scan", cap=None)
    assert {call.result().code for call in calls} == {"OK"}


def test_many_paused_tenants_leave_memory_for_others(site, lab):
    paused = {f"user{number}": {"cap": 0} for number in range(12)}
    limits = {"message_size": "512KiB", "memory": "4MiB"}
    gateway, admin = operated(
        lab, site.first, tenants=with_tokens(other={}, **paused), limits=limits
    )
    request, calls = grpc_request("affine", floats([[1] * 32_768])), []
    for name in paused:
        rpc, before = lab.rpc(gateway.address, bearer(name)), throttled(gateway)
        calls += [rpc.submit(request) for _ in range(20)]
        wait_until(lambda n=before: throttled(gateway) > n, f"{name} to fill its part")
    assert lab.rpc(gateway.address, OTHER).infer(request, timeout=10).code == "OK"

    for name in paused:
        admin.change(name, cap=None)
    assert {call.code().name for call in calls} == {"OK"}


def throttled(gateway):
    return gateway.metric("tidegate_throttled_requests")


def test_a_paused_tenants_sequences_go_on_and_new_ones_wait(site, lab):
    gateway, admin = beside_another(lab, site)
    client, rpc = (
        lab.client(gateway.address, "grpc", credentials=SCAN),
        lab.rpc(gateway.address, SCAN),
    )
    assert client.infer("accumulator", step(1), sequence_id=1, sequence_start=True).output == [1]
    admin.change("scan", cap=0)
    whole = {"sequence_id": 2, "sequence_start": True, "sequence_end": True}
    new = rpc.submit(grpc_request("accumulator", step(1), **whole))
    await_scan(admin, waiting=1, waiting_for="cap")
    assert client.infer("accumulator", step(2), sequence_id=1, sequence_end=True).output == [33]
    assert not new.done()
    admin.change("scan", cap=None)
    assert new.code().name == "OK"


def test_a_removed_tenants_waiting_work_is_refused(site, lab):
    gateway, admin = beside_another(lab, site, cap=0)
    calls = [lab.background(attempt, gateway.address, each, SCAN) for each in ("grpc", "http")]
    await_scan(admin, waiting=2)
    reload(gateway, {**one_pool(site.first.address), "tenants": with_tokens(other={})})
    assert [call.result() for call in calls] == [REFUSED] * 2


def test_a_servers_gpus_come_from_its_models_unless_configured(lab):
    server = lab.enter_context(Emulator(lab.path("emulator"), gpus=4))
    gateway, admin = operated(lab, server)
    assert admin.status()["gpus"] == 4
    reload(gateway, {"pools": {"main": {"backends": [{"grpc": server.address.grpc, "gpus": 2}]}}})
    assert admin.status()["gpus"] == 2

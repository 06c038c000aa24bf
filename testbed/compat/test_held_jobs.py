"""Under overload, new jobs wait in their start-up calls, or at least do not kill older ones."""

import re
import socket

import pytest
from tritonclient.grpc import service_pb2

from harness import models
from harness.address import split
from harness.gateway import ANY_PORTS, one_pool
from harness.jobs import Job, Jobs, burst
from harness.load import CheckedLoad
from harness.messages import grpc_request
from harness.rpc import outcome
from harness.waiting import PATIENCE, wait_until
from harness.web import fetch
from support import ROW, jam, row_sum
from tenancy import await_scan, operated, reload

HOLD = {"hold_jobs_above": "50ms"}
CONFIG = service_pb2.ModelConfigRequest(name="sleeper")


@pytest.fixture(scope="module")
def server(module_lab):
    """It serves 20 requests a second."""
    return module_lab.triton(models.sleeper(fixed_ms=50, max_batch_size=1))


def tables(server, scheduling=None, **scan):
    """The first endpoint is the tenant `scan`'s."""
    return {
        **one_pool(server.address, window=1),
        "scheduling": scheduling or {},
        "endpoints": {name: {**ANY_PORTS, "tenant": name} for name in ("scan", "other")},
        "tenants": {"scan": scan, "other": {}},
    }


def await_overload(admin):
    wait_until(lambda: admin.tenants()["scan"]["queue_delay_seconds"] > 0.2, "a long wait")


def overload(lab, gateway, admin, server):
    """The wait of `scan` only grows, until the returned gate opens."""
    gate, calls = jam(lab, gateway, server)
    # gRPC cancels a call that nothing refers to.
    lab.callback(calls.clear)
    await_overload(admin)
    return gate


def overloaded(lab, server, scheduling=None, **scan):
    gateway, admin = operated(lab, **tables(server, scheduling, **scan))
    return gateway, admin, overload(lab, gateway, admin, server)


def ask_config(lab, address, timeout=None):
    return lab.rpc(address).stub.ModelConfig.future(CONFIG, timeout=timeout)


@pytest.mark.parametrize("keys", [{"scheduling": HOLD}, HOLD], ids=["everyone", "tenant"])
def test_start_up_calls_wait_for_room_and_health_checks_do_not(server, lab, keys):
    gateway, admin, gate = overloaded(lab, server, **keys)
    address, model = gateway.address, {"name": "sleeper"}
    rpcs = {"ModelConfig": model, "ModelMetadata": model, "RepositoryIndex": {}}
    paths = {"models/sleeper/config": "GET", "models/sleeper": "GET", "repository/index": "POST"}
    by_grpc = [lab.background(lab.rpc(address).call, x, **fields) for x, fields in rpcs.items()]
    by_http = [lab.background(fetch, address.http, verb, f"/v2/{x}") for x, verb in paths.items()]
    await_scan(admin, held_jobs=6, waiting_for="new_jobs")
    assert admin.metric("tidegate_tenant_held_jobs", tenant="scan") == 6
    assert re.search(r"^scan .*6 new jobs wait for room", admin.output("status"), re.M)

    rpc = lab.rpc(address)
    assert rpc.call("ServerLive").reply.live
    assert rpc.call("ServerReady").reply.ready
    assert rpc.call("ModelReady", **model).reply.ready
    assert rpc.call("ServerMetadata").code == "OK"
    for path in ("", "/health/live", "/health/ready", "/models/sleeper/ready"):
        assert fetch(address.http, "GET", f"/v2{path}").status == 200
    assert lab.rpc(gateway.endpoints["other"]).call("ModelConfig", **model).code == "OK"
    assert not any(call.done() for call in by_grpc + by_http)

    gate.open()
    assert [call.result().code for call in by_grpc] == ["OK"] * 3
    assert [call.result().status for call in by_http] == [200] * 3
    await_scan(admin, held_jobs=0, waiting_for=None)


def test_a_job_that_has_begun_is_not_held(server, lab):
    gateway, admin = operated(lab, **tables(server, HOLD))
    running = lab.rpc(gateway.address)
    assert running.infer(grpc_request("sleeper", ROW)).code == "OK"
    overload(lab, gateway, admin, server)
    new = ask_config(lab, gateway.address)
    await_scan(admin, held_jobs=1)
    assert running.call("ModelConfig", name="sleeper").code == "OK"
    assert not new.done()


def test_a_tenants_zero_turns_holding_off_also_for_jobs_that_wait(server, lab):
    gateway, admin, _ = overloaded(lab, server, HOLD)
    held = ask_config(lab, gateway.address, PATIENCE)
    await_scan(admin, held_jobs=1)
    reload(gateway, tables(server, HOLD, hold_jobs_above="0s"))
    assert admin.tenants()["scan"]["held_jobs"] == 0
    assert outcome(held).code == "OK"
    assert fetch(gateway.address.http, "GET", "/v2/models/sleeper").status == 200
    assert admin.tenants()["scan"]["waiting"] > 0


def test_a_call_with_a_deadline_is_answered_before_it_passes(server, lab):
    gateway, admin, _ = overloaded(lab, server, HOLD)
    call = ask_config(lab, gateway.address, timeout=4)
    await_scan(admin, held_jobs=1)
    assert outcome(call).reply.config.name == "sleeper"
    await_scan(admin, held_jobs=0)


@pytest.mark.parametrize("way", ["grpc", "http", "cancel"])
def test_a_client_that_leaves_while_held_leaves_nothing_behind(server, lab, way):
    """With `cancel` it gives up only the call, and keeps its connection."""
    gateway, admin, gate = overloaded(lab, server, HOLD)
    connections, calls, exits = admin.tenants()["scan"]["connections"], [], []
    for _ in range(5):
        if way == "http":
            plain = lab.enter_context(socket.create_connection(split(gateway.address.http)))
            plain.sendall(b"GET /v2/models/sleeper/config HTTP/1.1\r\nhost: gateway\r\n\r\n")
            exits.append(plain.close)
        else:
            rpc = lab.rpc(gateway.address)
            calls.append(rpc.stub.ModelConfig.future(CONFIG))
            exits.append(rpc.channel.close if way == "grpc" else calls[-1].cancel)
    await_scan(admin, held_jobs=5)
    for leave in exits:
        leave()
    wait_until(lambda: admin.tenants()["scan"]["held_jobs"] == 0, "the jobs to go", 10)
    if way != "cancel":
        wait_until(lambda: admin.tenants()["scan"]["connections"] <= connections, "their closing")
    gate.open()
    with Jobs(gateway.address, [Job(requests=1, deadline=PATIENCE)]) as jobs:
        assert jobs.wait()[0].finished


def test_held_jobs_count_as_demand(server, lab):
    """The twelve running jobs can ask for one GPU and 0.6 of a backlog. Sixty more need five."""
    gateway, admin = operated(lab, **tables(server, HOLD))

    def demand():
        return admin.metric("tidegate_pool_gpus_demanded")

    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance(20)
        await_overload(admin)
        assert demand() < 3
        with Jobs(gateway.address, burst(Job(deadline=PATIENCE), 60, 0)):
            wait_until(lambda: admin.tenants()["scan"]["held_jobs"] > 50, "the jobs to be held")
            wait_until(lambda: demand() > 4, "the demand to rise")
        wait_until(lambda: demand() < 3, "the demand to fall")
    assert load.failures == []


@pytest.mark.alone
def test_all_of_a_burst_finish_when_jobs_are_held(server, lab):
    """Three times as many as could meet their deadlines. They all come from one address, so the
    first 32 connections may pass for one job's, and a deadline must cover their work."""
    gateway = lab.front(server, scheduling={"hold_jobs_above": "300ms"})
    with Jobs(gateway.address, burst(Job(requests=1, deadline=3, connections=2), 90, 2)) as jobs:
        assert [fate.failure for fate in jobs.wait()] == [None] * 90


@pytest.mark.alone
def test_older_jobs_survive_a_burst_with_nothing_configured(server, lab):
    gateway = lab.front(server)
    with Jobs(gateway.address, burst(Job("old", requests=15, deadline=3), 4, 0)) as old:
        wait_until(lambda: all(fate.replies for fate in old.fates), "the older jobs to run")
        with Jobs(gateway.address, burst(Job("new", requests=2, deadline=3), 180, 0.5)) as new:
            deaths = [fate.ended for fate in new.wait() if fate.failure]
        assert [fate.failure for fate in old.wait()] == [None] * 4
    assert min(deaths) < min(fate.ended for fate in old.fates), "they never met the overload"

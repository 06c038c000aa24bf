"""Beside models on GPUs, time on `KIND_CPU` instances is not GPU time.

Triton loads no `KIND_GPU` instance without a GPU. `KIND_MODEL`, with which a model picks its own
GPUs, stands in for it.
"""

from dataclasses import replace

import pytest

from harness import models
from harness.messages import grpc_request
from harness.waiting import wait_until
from support import ROW
from tenancy import SCAN, await_scan, operated, with_tokens


@pytest.fixture(scope="module")
def server(module_lab):
    on_cpu, other = (models.sleeper(name, fixed_ms=20) for name in ("on_cpu", "on_gpu"))
    config = {**other.config, "instance_group": [{"kind": "KIND_MODEL", "count": 1}]}
    return module_lab.triton(on_cpu, replace(other, config=config))


def billed(admin, requests):
    wait_until(lambda: sum(int(x["requests"]) for x in admin.usage()) == requests, "the counts")
    return {row["model"]: float(row["gpu_seconds"]) for row in admin.usage()}


@pytest.mark.parametrize("capped", ["tenant", "group"])
def test_a_cpu_model_is_neither_capped_nor_billed(server, lab, capped):
    """One request to the other model uses up the cap for many minutes."""
    limits = {"tenant": {}, "group": {}, capped: {"cap": 0.00001}}
    tenants = with_tokens(scan={"group": "cms", **limits["tenant"]})
    gateway, admin = operated(lab, server, tenants=tenants, groups={"cms": limits["group"]})
    rpc = lab.rpc(gateway.address, SCAN)
    assert rpc.infer(grpc_request("on_gpu", ROW)).code == "OK"
    waiting = rpc.submit(grpc_request("on_gpu", ROW))
    await_scan(admin, waiting_for="cap" if capped == "tenant" else "group_cap")

    assert {rpc.infer(grpc_request("on_cpu", ROW)).code for _ in range(10)} == {"OK"}
    assert not waiting.done()
    seconds = billed(admin, 11)
    assert seconds["on_cpu"] == 0
    assert seconds["on_gpu"] > 0


@pytest.mark.parametrize("paused", ["tenant", "group"])
def test_a_cap_of_zero_pauses_cpu_models_too(server, lab, paused):
    limits = {"tenant": {}, "group": {}, paused: {"cap": 0}}
    tenants = with_tokens(scan={"group": "cms", **limits["tenant"]})
    gateway, admin = operated(lab, server, tenants=tenants, groups={"cms": limits["group"]})
    call = lab.rpc(gateway.address, SCAN).submit(grpc_request("on_cpu", ROW))
    wait_until(lambda: call.done() or admin.tenants()["scan"]["waiting"], "the request to arrive")
    assert not call.done()
    admin.output(paused, "set", "scan" if paused == "tenant" else "cms", "--cap", "none")
    assert call.code().name == "OK"

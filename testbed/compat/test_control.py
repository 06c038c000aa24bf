"""Calls that change servers, shared memory, and gRPC's health and reflection services."""

import json

import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import service_pb2

from harness import models
from harness.address import free_address
from harness.gateway import one_pool
from harness.messages import grpc_request, json_request
from harness.waiting import wait_until
from harness.web import answers, fetch
from support import ROW

SERVICE = "inference.GRPCInferenceService"


def get(server, path):
    return fetch(server.address.http, "GET", path).json()


def control(lab, gateway, protocol, action, model):
    """Loads or unloads, and returns the error's text or nothing."""
    if protocol == "grpc":
        return (
            lab.rpc(gateway.address).call(f"RepositoryModel{action.title()}", model_name=model).text
        )
    reply = fetch(gateway.address.http, "POST", f"/v2/repository/models/{model}/{action}")
    return "" if reply.status == 200 else reply.json()["error"]


def test_changes_are_refused_by_default(site, lab):
    def state():
        return [get(site.first, path) for path in ("/v2/trace/setting", "/v2/logging")]

    before, rpc = state(), lab.rpc(site.gateway.address)
    for result in (
        rpc.call("RepositoryModelLoad", model_name="never_loaded"),
        rpc.call("RepositoryModelUnload", model_name="text"),
        rpc.call("TraceSetting", settings={"trace_rate": {"value": ["7"]}}),
        rpc.call("LogSettings", settings={"log_info": {"bool_param": False}}),
    ):
        assert result.code == "UNAVAILABLE"
        assert "not allowed" in result.text
    for path, body in (
        ("/v2/repository/models/never_loaded/load", None),
        ("/v2/repository/models/text/unload", None),
        ("/v2/trace/setting", b'{"trace_rate": "7"}'),
        ("/v2/models/text/trace/setting", b'{"trace_rate": "7"}'),
        ("/v2/logging", b'{"log_info": false}'),
    ):
        reply = fetch(site.gateway.address.http, "POST", path, body)
        assert reply.status == 503
        assert "not allowed" in reply.json()["error"]
    assert state() == before
    assert answers(site.first.address.http, "/v2/models/text/ready")
    assert not answers(site.first.address.http, "/v2/models/never_loaded/ready")


@pytest.mark.parametrize(
    ("method", "fields", "path"),
    [
        ("TraceSetting", {}, "/v2/trace/setting"),
        ("TraceSetting", {"model_name": "other"}, "/v2/models/other/trace/setting"),
        ("TraceSetting", {"model_name": "nope"}, "/v2/models/nope/trace/setting"),
        ("LogSettings", {}, "/v2/logging"),
        ("SystemSharedMemoryStatus", {}, "/v2/systemsharedmemory/status"),
        ("SystemSharedMemoryStatus", {"name": "r"}, "/v2/systemsharedmemory/region/r/status"),
        ("CudaSharedMemoryStatus", {}, "/v2/cudasharedmemory/status"),
    ],
    ids=str,
)
def test_reading_settings_and_status(site, method, fields, path):
    ours, real = site.ask_grpc("other", lambda rpc: rpc.call(method, **fields))
    assert ours == real
    ours, real = site.ask_http("other", "GET", path)
    assert (ours.status, ours.json()) == (real.status, real.json())


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_allowed_loads_and_unloads_fan_out(lab, protocol):
    servers = lab.tritons(2, models.text())
    gateway = lab.front(*servers, control={"models": True})

    def holders(model):
        return [answers(server.address.http, f"/v2/models/{model}/ready") for server in servers]

    for server in servers:
        models.affine().install(server.repository)
    assert control(lab, gateway, protocol, "load", "affine") == ""
    assert holders("affine") == [True, True]
    # As with Triton, the model can be used as soon as the call returns.
    assert lab.client(gateway.address, protocol).infer("affine", ROW).code == "OK"
    assert control(lab, gateway, protocol, "unload", "affine") == ""
    assert holders("affine") == [False, False]

    models.affine("partial").install(servers[0].repository)
    error = control(lab, gateway, protocol, "load", "partial")
    assert all(server.address.grpc in error for server in servers)
    assert "failed to poll from model repository" in error
    wait_until(lambda: gateway.has_model("partial"), "the server that did load it")

    assert (
        "not allowed"
        in lab.rpc(gateway.address)
        .call("LogSettings", settings={"log_info": {"bool_param": False}})
        .text
    )


def test_allowed_settings_fan_out(lab):
    servers = lab.tritons(2, models.text())
    gateway = lab.front(*servers, control={"settings": True})
    rpc = lab.rpc(gateway.address)
    traced = rpc.call("TraceSetting", settings={"trace_rate": {"value": ["7"]}})
    assert list(traced.reply.settings["trace_rate"].value) == ["7"]
    logged = fetch(gateway.address.http, "POST", "/v2/logging", b'{"log_info": false}')
    assert logged.json()["log_info"] is False
    for server in servers:
        assert get(server, "/v2/trace/setting")["trace_rate"] == "7"
        assert get(server, "/v2/logging")["log_info"] is False
    assert "not allowed" in control(lab, gateway, "grpc", "unload", "text")


@pytest.mark.parametrize("kind", ["System", "Cuda"])
def test_shared_memory_cannot_be_registered_but_may_be_released(site, lab, kind):
    rpc, path = lab.rpc(site.gateway.address), f"/v2/{kind.lower()}sharedmemory"
    result = rpc.call(f"{kind}SharedMemoryRegister", name="r", byte_size=16)
    assert result.code == "UNIMPLEMENTED"
    assert "shared memory" in result.text
    reply = fetch(
        site.gateway.address.http, "POST", f"{path}/region/r/register", b'{"byte_size": 16}'
    )
    assert reply.status == 501
    assert "shared memory" in reply.json()["error"]

    assert rpc.call(f"{kind}SharedMemoryUnregister").code == "OK"
    assert fetch(site.gateway.address.http, "POST", f"{path}/unregister").status == 200


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_inference_in_shared_memory_is_refused(site, lab, side):
    request, body = grpc_request("affine", ROW), json.loads(json_request(ROW))
    request.outputs.add(name="OUTPUT")
    body["outputs"] = [{"name": "OUTPUT"}]
    parameters = getattr(request, side)[0].parameters
    parameters["shared_memory_region"].string_param = "r"
    parameters["shared_memory_byte_size"].int64_param = 16
    body[side][0]["parameters"] = {"shared_memory_region": "r", "shared_memory_byte_size": 16}

    result = lab.rpc(site.gateway.address).infer(request)
    assert result.code == "UNIMPLEMENTED"
    assert "shared memory" in result.text
    reply = fetch(
        site.gateway.address.http, "POST", "/v2/models/affine/infer", json.dumps(body).encode()
    )
    assert reply.status == 501
    assert "shared memory" in reply.json()["error"]


def test_grpc_health_mirrors_readiness(site, lab):
    def status(gateway):
        health = health_pb2_grpc.HealthStub(lab.rpc(gateway.address).channel)
        reply = health.Check(health_pb2.HealthCheckRequest(), timeout=60)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    assert status(site.gateway) == "SERVING"
    assert status(lab.gateway(one_pool(free_address()), ready=False)) == "NOT_SERVING"


def test_reflection_describes_the_whole_service(site, lab):
    database = ProtoReflectionDescriptorDatabase(lab.rpc(site.gateway.address).channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    pool = descriptor_pool.DescriptorPool(database)
    real = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert set(pool.FindServiceByName(SERVICE).methods_by_name) == set(real.methods_by_name)
    assert (
        pool.FindMessageTypeByName("inference.ModelConfig").fields_by_name["max_batch_size"].number
        == 4
    )

"""Loading models and changing settings are privileges of named tenants."""

from types import SimpleNamespace

import pytest
from tritonclient.grpc import service_pb2

from harness import models
from harness.web import answers, fetch
from tenancy import bearer, endpoints, send_bytes, with_tokens

DENIED = "PERMISSION_DENIED"
RATE = {"trace_rate": {"value": ["7"]}}


@pytest.fixture(scope="module")
def farm(module_lab):
    servers = module_lab.tritons(2, models.text())
    for server in servers:
        for name in ("cms-tagger", "cms-pinned", "atlas-tagger"):
            models.affine(name).install(server.repository)
    tenants = with_tokens(
        user={},
        loader={"control": {"models": True}, "models": ["cms-*"], "pools": ["one"]},
        tuner={"control": {"settings": True}, "pools": ["two"]},
        roamer={"control": {"models": True}},
        narrow={"control": {"settings": True}, "models": ["cms-*"]},
    )
    pools = {
        name: {"backends": [server.address.grpc]}
        for name, server in zip(("one", "two"), servers, strict=True)
    }
    config = {
        "endpoints": endpoints(first={"pools": ["one"]}, second={"pools": ["two"]}),
        "pools": pools,
        "models": {"cms-pinned": {"pools": ["two"]}},
        "tenants": tenants,
    }
    gateway = module_lab.gateway(config)
    address = gateway.address

    def holders(model):
        return [answers(server.address.http, f"/v2/models/{model}/ready") for server in servers]

    def settings(path, key):
        return [fetch(server.address.http, "GET", path).json()[key] for server in servers]

    def post(tenant, path, body=None):
        return fetch(address.http, "POST", path, body, credentials=bearer(tenant)).status

    return SimpleNamespace(
        gateway=gateway,
        servers=servers,
        address=address,
        holders=holders,
        settings=settings,
        post=post,
    )


@pytest.mark.parametrize("tenant", ["user", "tuner"])
def test_model_control_is_denied_without_the_privilege(farm, lab, tenant):
    rpc = lab.rpc(farm.address, bearer(tenant))
    for action, model in (("load", "cms-tagger"), ("unload", "text")):
        assert rpc.call(f"RepositoryModel{action.title()}", model_name=model).code == DENIED
        assert farm.post(tenant, f"/v2/repository/models/{model}/{action}") == 403
    assert farm.holders("cms-tagger") == [False, False]
    assert farm.holders("text") == [True, True]


@pytest.mark.parametrize("tenant", ["user", "loader"])
def test_settings_are_denied_without_the_privilege(farm, lab, tenant):
    rpc = lab.rpc(farm.address, bearer(tenant))
    assert rpc.call("TraceSetting", settings=RATE).code == DENIED
    assert rpc.call("LogSettings", settings={"log_info": {"bool_param": False}}).code == DENIED
    assert farm.post(tenant, "/v2/trace/setting", b'{"trace_rate": "7"}') == 403
    assert farm.post(tenant, "/v2/logging", b'{"log_info": false}') == 403
    assert farm.settings("/v2/logging", "log_info")[0] is True


def test_a_privileged_tenant_loads_only_in_its_pools(farm, lab):
    rpc = lab.rpc(farm.address, bearer("loader"))
    assert rpc.call("RepositoryModelLoad", model_name="cms-tagger").code == "OK"
    assert farm.holders("cms-tagger") == [True, False]
    assert farm.post("loader", "/v2/repository/models/cms-tagger/unload") == 200
    assert farm.holders("cms-tagger") == [False, False]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(
    ("tenant", "endpoint", "model", "expected"),
    [
        pytest.param("loader", "main", "cms-tagger", [True, False], id="tenant"),
        pytest.param("roamer", "first", "cms-tagger", [True, False], id="endpoint"),
        pytest.param("roamer", "main", "cms-pinned", [False, True], id="model"),
        pytest.param("loader", "second", "cms-tagger", [False, False], id="tenant-and-endpoint"),
        pytest.param("loader", "main", "cms-pinned", [False, False], id="tenant-and-model"),
    ],
)
def test_a_load_keeps_to_the_pools_of_tenant_endpoint_and_model(
    farm, lab, protocol, tenant, endpoint, model, expected
):
    address, path = farm.gateway.endpoints[endpoint], f"/v2/repository/models/{model}/load"
    for server in farm.servers:
        lab.callback(server.unload, model)
    if protocol == "grpc":
        rpc = lab.rpc(address, bearer(tenant))
        is_done = rpc.call("RepositoryModelLoad", model_name=model).code == "OK"
    else:
        is_done = fetch(address.http, "POST", path, credentials=bearer(tenant)).status == 200
    assert (farm.holders(model), is_done) == (expected, any(expected))


@pytest.mark.parametrize(("tenant", "endpoint"), [("loader", "main"), ("roamer", "first")])
def test_an_unload_keeps_to_the_callers_pools(farm, lab, tenant, endpoint):
    for server in farm.servers:
        server.load(models.affine("cms-tagger"))
        lab.callback(server.unload, "cms-tagger")
    rpc = lab.rpc(farm.gateway.endpoints[endpoint], bearer(tenant))
    assert rpc.call("RepositoryModelUnload", model_name="cms-tagger").code == "OK"
    assert farm.holders("cms-tagger") == [False, True]


@pytest.mark.parametrize(("action", "model"), [("Load", "atlas-tagger"), ("Unload", "text")])
def test_a_privileged_tenant_controls_only_its_models(farm, lab, action, model):
    rpc, method = lab.rpc(farm.address, bearer("loader")), f"RepositoryModel{action}"
    before, request = farm.holders(model), getattr(service_pb2, f"{method}Request")
    twice = b"".join(request(model_name=x).SerializeToString() for x in ("cms-tagger", model))
    assert send_bytes(rpc, method, twice).code != "OK"
    assert rpc.call(method, model_name=model).code != "OK"
    for spelling in (model, f"%{ord(model[0]):x}{model[1:]}"):
        assert farm.post("loader", f"/v2/repository/models/{spelling}/{action.lower()}") != 200
    # These fit its pattern. Triton unloads an unknown name without complaint.
    rpc.call(method, model_name=f"cms-tagger/../{model}")
    farm.post("loader", f"/v2/repository/models/cms-tagger%2F..%2F{model}/{action.lower()}")
    assert farm.holders(model) == before
    assert list(rpc.call("RepositoryIndex").reply.models) == []


def test_a_privileged_tenant_changes_settings_only_in_its_pools(farm, lab):
    assert lab.rpc(farm.address, bearer("tuner")).call("TraceSetting", settings=RATE).code == "OK"
    assert farm.post("tuner", "/v2/logging", b'{"log_info": false}') == 200
    assert farm.settings("/v2/trace/setting", "trace_rate") == ["1000", "7"]
    assert farm.settings("/v2/logging", "log_info") == [True, False]


def test_a_hidden_models_trace_settings_cannot_be_changed(farm, lab):
    path, rpc = "/v2/models/text/trace/setting", lab.rpc(farm.address, bearer("narrow"))
    assert rpc.call("TraceSetting", model_name="text", settings=RATE).code != "OK"
    assert farm.post("narrow", path, b'{"trace_rate": "7"}') != 200
    assert farm.settings(path, "trace_rate")[0] == "1000"

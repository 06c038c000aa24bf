"""The calls that clients make before they infer, through the gateway and directly."""

import pytest
import tritonclient.grpc
import tritonclient.http

from harness.messages import floats, grpc_request, json_request, model_path
from harness.web import fetch

SERVED = [
    ("affine", ""),
    ("affine", "1"),
    ("affine", "01"),
    ("other", ""),
    ("other", "3"),
    ("text", ""),
    ("twice", ""),
    ("words", ""),
    ("accumulator", ""),
]
NOT_SERVED = [
    ("nope", ""),
    ("nope", "1"),
    ("nope", "abc"),
    ("never_loaded", ""),
    ("affine", "7"),
    ("affine", "0"),
    ("affine", "-1"),
    ("affine", "abc"),
    ("affine", "99999999999999999999"),
    ("gone", ""),
    ("gone", "1"),
    ("broken", ""),
    ("broken", "1"),
]
INDEX = {
    ("accumulator", "1"),
    ("affine", "1"),
    ("affine", "2"),
    ("other", "3"),
    ("picky", "1"),
    ("sleeper", "1"),
    ("text", "1"),
    ("twice", "1"),
    ("words", "1"),
}


def meaning(reply):
    return reply.status, reply.json() if reply.body else None


@pytest.mark.parametrize(("name", "version"), [*SERVED, *NOT_SERVED, ("", "")])
def test_grpc_model_questions(site, name, version):
    for method in ("ModelReady", "ModelMetadata", "ModelConfig"):
        ours, real = site.ask_grpc(
            name, lambda rpc, m=method: rpc.call(m, name=name, version=version)
        )
        assert ours == real, method


@pytest.mark.parametrize(("name", "version"), SERVED + NOT_SERVED)
def test_http_model_questions(site, name, version):
    for route in ("", "/ready", "/config"):
        ours, real = site.ask_http(name, "GET", model_path(name, version) + route)
        assert meaning(ours) == meaning(real), route


@pytest.mark.parametrize(("name", "version"), NOT_SERVED)
def test_using_what_is_not_served_gets_tritons_error(site, name, version):
    inputs, path = floats([[1, 2]]), model_path(name, version)
    for question in (
        lambda rpc: rpc.infer(grpc_request(name, inputs, version)),
        lambda rpc: rpc.call("ModelStatistics", name=name, version=version),
    ):
        ours, real = site.ask_grpc(name, question)
        assert real.code != "OK"
        assert ours == real
    for request in (
        ("POST", f"{path}/infer", json_request(inputs)),
        ("POST", f"{path}/generate", b'{"INPUT": [1]}'),
        ("GET", f"{path}/stats"),
    ):
        ours, real = site.ask_http(name, *request)
        assert real.status != 200
        assert meaning(ours) == meaning(real), request


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v2/health/live"),
        ("GET", "/v2/models/affine/ready?verbose=1"),
        ("GET", "/v2/models/%61ffine"),
        ("GET", "/nope"),
        ("GET", "/v2/"),
        ("GET", "/v2/models"),
        ("GET", "/v2/models/affine/"),
        ("GET", "/v2/models//config"),
        ("GET", "/v2/models/affine/nope"),
        ("GET", "/v2/models/affine/infer"),
        ("GET", "/v2/models/nope/infer"),
        ("GET", "/v2/models/text/generate"),
        ("GET", "/v2/repository/index"),
        ("PUT", "/v2/models/affine/infer"),
        ("POST", "/v2"),
        ("POST", "/v2/health/live"),
        ("POST", "/v2/models/affine"),
        ("POST", "/v2/models/affine/config"),
        ("POST", "/v2/models/stats"),
        ("DELETE", "/v2/logging"),
    ],
)
def test_paths_and_verbs(site, method, path):
    ours, real = site.ask_http("affine", method, path)
    assert meaning(ours) == meaning(real)


@pytest.fixture(params=["grpc", "http"])
def client(request, site):
    library = getattr(tritonclient, request.param)
    with library.InferenceServerClient(getattr(site.gateway.address, request.param)) as client:
        yield client


def test_a_model_that_failed_to_load_takes_nothing_else_out(site, client):
    assert fetch(site.first.address.http, "GET", "/v2/health/ready").status == 400
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("text")
    assert not client.is_model_ready("broken")


def test_the_index_is_the_union_of_what_can_be_served(client):
    if isinstance(client, tritonclient.grpc.InferenceServerClient):
        index = client.get_model_repository_index(as_json=True)["models"]
    else:
        index = client.get_model_repository_index()
    listed = [(model["name"], model["version"], model["state"]) for model in index]
    assert sorted(listed) == sorted((*entry, "READY") for entry in INDEX)


def test_the_index_takes_tritons_options(site):
    reply = fetch(site.gateway.address.http, "POST", "/v2/repository/index", b'{"ready": true}')
    assert {(model["name"], model["version"]) for model in reply.json()} == INDEX
    ours, real = site.ask_grpc("", lambda rpc: rpc.call("RepositoryIndex", repository_name="x"))
    assert ours == real


def test_server_metadata_lists_only_what_works(site):
    ours, real = site.ask_grpc("", lambda rpc: rpc.call("ServerMetadata").reply)
    working = {
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "parameters",
        "schedule_policy",
        "sequence",
        "statistics",
    }
    refused = {"system_shared_memory", "cuda_shared_memory"}
    assert working <= set(ours.extensions) <= set(real.extensions) - refused
    assert fetch(site.gateway.address.http, "GET", "/v2").json() == {
        "name": ours.name,
        "version": ours.version,
        "extensions": list(ours.extensions),
    }

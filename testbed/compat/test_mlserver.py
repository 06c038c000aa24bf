"""A plain KServe v2 server, without Triton's extensions, as a backend."""

from types import SimpleNamespace

import pytest

from harness import models
from harness.gateway import one_pool
from harness.lab import Lab
from harness.messages import floats, grpc_request
from harness.mlserver import MLServer

# MLServer's versions are optional, and need not be numbers.
VERSIONS = {"numbered": "1", "tagged": "v0.1.0", "plain": None}
PAIR = floats([[1, 2]])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("mixed")) as lab:
        mlserver = lab.enter_context(MLServer(lab.path("mlserver"), VERSIONS))
        triton = lab.triton(models.affine())
        gateway = lab.gateway(one_pool(mlserver.address, triton.address))
        yield SimpleNamespace(mlserver=mlserver, gateway=gateway)


@pytest.mark.parametrize("model", VERSIONS)
def test_inference(mixed, lab, transport, model):
    client = lab.client(mixed.gateway.address, transport)
    assert client.infer(model, PAIR).output == [3, 6]
    assert client.infer(model, PAIR, VERSIONS[model] or "").output == [3, 6]
    assert client.infer("affine", PAIR).output == [3, 5]


@pytest.mark.parametrize("model", VERSIONS)
def test_replies_are_mlservers_own(mixed, lab, model):
    ours, real = lab.rpc(mixed.gateway.address), lab.rpc(mixed.mlserver.address)
    request = grpc_request(model, PAIR, VERSIONS[model] or "", "mine")
    assert ours.infer(request) == real.infer(request)
    assert ours.call("ModelReady", name=model).reply.ready
    metadata = [rpc.call("ModelMetadata", name=model).reply for rpc in (ours, real)]
    assert metadata[0].inputs == metadata[1].inputs
    assert ours.call("ModelConfig", name=model).code == "UNIMPLEMENTED"


def test_its_models_are_listed_and_have_statistics(mixed, lab):
    rpc = lab.rpc(mixed.gateway.address)
    index = rpc.call("RepositoryIndex").reply.models
    assert {model.name: model.state for model in index} == dict.fromkeys(
        [*VERSIONS, "affine"], "READY"
    )
    # Some clients read the first entry without checking that there is one.
    for name in VERSIONS:
        assert [
            entry.name for entry in rpc.call("ModelStatistics", name=name).reply.model_stats
        ] == [name]
    assert "affine" in {entry.name for entry in rpc.call("ModelStatistics").reply.model_stats}

"""Unmodified tritonclient works against the emulator, which refuses what Triton refuses."""

from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from bench.emulated import PARTICLENET, SHAPES
from harness import metrics, models
from harness.emulator import Emulator
from harness.lab import Lab
from harness.messages import floats, grpc_request
from support import ROW

# For each model, the shapes of its inputs without the batch, and of its outputs.
SCIENCE = {
    "facile_all_v2": ({"input": [47]}, {"output/BiasAdd": [1]}),
    "deepmet": (
        {"input": [4500, 8], **{f"input_cat{n}": [4500, 1] for n in range(3)}},
        {"output/BiasAdd": [2]},
    ),
    PARTICLENET: (SHAPES[PARTICLENET], {"softmax": [8]}),
    "cnn_emtrkmichel_1": (
        {"main_input": [48, 48, 1]},
        {"em_trk_none_netout/Softmax": [3], "michel_netout/Sigmoid": [1]},
    ),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    with Emulator(tmp_path_factory.mktemp("emulator")) as emulator:
        yield emulator


@pytest.fixture(scope="module")
def twins(tmp_path_factory, emulator):
    """The emulator, and a real Triton whose `echo` model takes the same input."""
    with Lab(tmp_path_factory.mktemp("twin")) as lab:
        yield SimpleNamespace(
            ours=emulator, real=lab.triton(models.affine("echo", max_batch_size=64))
        )


def infer(emulator, protocol, model, seed):
    library, (inputs, outputs) = getattr(tritonclient, protocol), SCIENCE[model]
    random = np.random.default_rng(seed)
    tensors = [
        library.InferInput(name, [3, *shape], "FP32").set_data_from_numpy(
            random.random([3, *shape], dtype=np.float32)
        )
        for name, shape in inputs.items()
    ]
    with library.InferenceServerClient(getattr(emulator.address, protocol)) as client:
        assert client.is_server_ready()
        assert client.is_model_ready(model)
        result = client.infer(model, tensors)
    for name, shape in outputs.items():
        assert list(result.as_numpy(name).shape) == [3, *shape]
    return [result.as_numpy(name).tolist() for name in outputs]


@pytest.mark.parametrize("model", SCIENCE)
def test_outputs_depend_on_the_inputs_and_not_on_the_protocol(emulator, model):
    first = infer(emulator, "grpc", model, seed=1)
    assert infer(emulator, "http", model, seed=1) == first
    assert infer(emulator, "grpc", model, seed=2) != first


def test_tritonclient_reads_its_description_and_statistics(lab):
    emulator = lab.enter_context(Emulator(lab.path("emulator"), models=["echo"]))
    assert len(lab.client(emulator.address, "http").infer("echo", floats([[1]] * 5)).output) == 20
    with (
        tritonclient.grpc.InferenceServerClient(emulator.address.grpc) as grpc,
        tritonclient.http.InferenceServerClient(emulator.address.http) as http,
    ):
        assert "emulat" in grpc.get_server_metadata().name
        assert [model["name"] for model in http.get_model_repository_index()] == ["echo"]
        assert grpc.get_model_config("echo").config.max_batch_size == 64
        assert http.get_model_config("echo")["max_batch_size"] == 64
        assert http.get_model_metadata("echo")["inputs"][0]["shape"] == [-1, -1]
        assert grpc.get_inference_statistics("echo").model_stats[0].inference_count == 5
        assert http.get_inference_statistics("echo")["model_stats"][0]["inference_count"] == 5
    assert metrics.total(emulator.address.metrics, "nv_inference_count", model="echo") == 5


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(
    ("model", "inputs", "version"),
    [
        pytest.param("nope", ROW, "", id="unknown-model"),
        pytest.param("echo", ROW, "7", id="unknown-version"),
        pytest.param("echo", floats([[[1, 2]]]), "", id="rank"),
        pytest.param("echo", floats([1, 2]), "", id="no-batch-dimension"),
        pytest.param("echo", floats([[1]] * 65), "", id="batch-too-large"),
        pytest.param("echo", {"INPUT": np.ones((1, 1), np.int32)}, "", id="datatype"),
        pytest.param("echo", {"X": ROW["INPUT"]}, "", id="unknown-input"),
        pytest.param("echo", {}, "", id="missing-input"),
    ],
)
def test_errors_have_real_tritons_wording(twins, lab, protocol, model, inputs, version):
    ours, real = (
        lab.client(server.address, protocol).infer(model, inputs, version, "mine")
        for server in (twins.ours, twins.real)
    )
    assert real.code != "OK"
    assert ours == real


def test_a_wrong_byte_size_has_real_tritons_wording(twins, lab):
    request = grpc_request("echo", ROW)
    request.raw_input_contents[0] = b"1234"
    ours, real = (lab.rpc(server.address).infer(request) for server in (twins.ours, twins.real))
    assert real.code == "INVALID_ARGUMENT"
    assert ours == real

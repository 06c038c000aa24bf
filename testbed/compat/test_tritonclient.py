"""Unmodified tritonclient gets the same outputs and errors through the gateway as directly."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness.messages import floats, texts

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=["grpc", "http", "http-json"])
def mode(request):
    return request.param


def infer(
    address, mode, model, inputs, outputs=("OUTPUT",), classes=0, compression=None, **options
):
    """Returns the response's header and its outputs."""
    if mode == "grpc":
        library, target, encoding = tritonclient.grpc, address.grpc, {}
        options["compression_algorithm"] = compression
    else:
        library, target, encoding = tritonclient.http, address.http, {"binary_data": mode == "http"}
        options["request_compression_algorithm"] = compression
        options["response_compression_algorithm"] = compression
    tensors = [
        library.InferInput(
            name, values.shape, np_to_triton_dtype(values.dtype)
        ).set_data_from_numpy(values, **encoding)
        for name, values in inputs.items()
    ]
    wanted = [
        library.InferRequestedOutput(name, class_count=classes, **encoding) for name in outputs
    ]
    with library.InferenceServerClient(target) as client:
        result = client.infer(model, tensors, outputs=wanted, **options)
    return result.get_response(), {name: result.as_numpy(name).tolist() for name in outputs}


def same_outputs(site, mode, model, *args, **options):
    ours, real = (
        infer(server.address, mode, model, *args, **options)
        for server in (site.gateway, site.holder(model))
    )
    assert ours == real
    return ours[1]


@pytest.mark.parametrize(
    ("model", "version", "expected"),
    [
        ("affine", "", 2 * VALUES + 2),
        ("affine", "1", 2 * VALUES + 1),
        ("affine", "2", 2 * VALUES + 2),
        ("picky", "", 2 * VALUES + 1),
        ("other", "", 2 * VALUES + 3),
        ("twice", "", 4 * VALUES + 3),
    ],
    ids=["latest", "v1", "v2", "on-first-server", "on-second-server", "ensemble"],
)
def test_outputs(site, mode, model, version, expected):
    outputs = same_outputs(
        site, mode, model, floats(VALUES), model_version=version, request_id="é1"
    )
    assert outputs == {"OUTPUT": expected.tolist()}


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
@pytest.mark.parametrize("version", ["", "1"], ids=["latest", "named"])
def test_compression(site, mode, compression, version):
    values = np.arange(40_000).reshape(2, -1) % 100
    outputs = same_outputs(
        site, mode, "affine", floats(values), compression=compression, model_version=version
    )
    assert outputs["OUTPUT"] == (2 * values + int(version or 2)).tolist()


@pytest.mark.parametrize("mode", ["grpc", "http"])
def test_tensors_larger_than_grpcs_default_limit(site, mode):
    values = np.arange(1_500_000).reshape(2, -1)
    outputs = infer(site.gateway.address, mode, "other", floats(values))[1]
    assert np.array_equal(outputs["OUTPUT"], 2 * values + 3)


def test_strings_and_several_outputs(site, mode):
    outputs = same_outputs(
        site, mode, "text", texts("tide", "", '"}]\\'), ("text_output", "length")
    )
    assert outputs["length"] == [4, 0, 4]


def test_classification(site, mode):
    outputs = same_outputs(site, mode, "other", floats([[5, 9, 7]]), classes=2)
    assert np.array(outputs["OUTPUT"], dtype=str).tolist() == [["21.000000:1", "17.000000:2"]]


def test_scheduling_and_custom_parameters(site, mode):
    options = {"priority": 1, "timeout": 50_000_000, "parameters": {"a": "b", "c": 1, "d": True}}
    assert same_outputs(site, mode, "other", floats([[1]]), **options) == {"OUTPUT": [[5]]}


@pytest.mark.parametrize(
    ("model", "inputs", "options"),
    [
        pytest.param("nope", floats([[1]]), {}, id="unknown-model"),
        pytest.param("affine", floats([[1]]), {"model_version": "7"}, id="unknown-version"),
        pytest.param("affine", floats([[[1]]]), {}, id="rank"),
        pytest.param("sleeper", floats([[1, 2]]), {"request_id": "mine"}, id="dimension"),
        pytest.param("affine", floats(np.ones((9, 1))), {}, id="batch-too-large"),
        pytest.param("other", floats(np.ones((9, 1))), {"request_id": "mine"}, id="batch-with-id"),
        pytest.param("affine", {"INPUT": np.ones((1, 1), np.int32)}, {}, id="datatype"),
        pytest.param("affine", {"X": VALUES}, {}, id="unknown-input"),
        pytest.param("affine", {"INPUT": VALUES, "X": VALUES}, {}, id="extra-input"),
        pytest.param("affine", {}, {}, id="missing-input"),
        pytest.param("affine", floats([[1]]), {"outputs": ["X"]}, id="unknown-output"),
        pytest.param("picky", floats([[-1]]), {}, id="the-models-own-error"),
        pytest.param("twice", floats([[[1]]]), {}, id="ensemble"),
        pytest.param("words", texts("a"), {"outputs": ["text_output"]}, id="decoupled"),
    ],
)
def test_errors(site, mode, model, inputs, options):
    errors = []
    for server in (site.gateway, site.holder(model)):
        with pytest.raises(InferenceServerException) as raised:
            infer(server.address, mode, model, inputs, **options)
        errors.append((raised.value.status(), raised.value.message()))
    assert errors[0] == errors[1]

"""Builds inference requests from arrays, without the checks of a client library."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tritonclient import utils
from tritonclient.grpc import service_pb2

Inputs = Mapping[str, NDArray[Any]]
Parameter = bool | int | str

PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def floats(values: ArrayLike) -> Inputs:
    """The input of the affine and sleeper models."""
    return {"INPUT": np.array(values, dtype=np.float32)}


def texts(*values: str) -> Inputs:
    """The input of the text and words models."""
    return {"text_input": np.array(values, dtype=object)}


def step(value: int) -> Inputs:
    """The input of the accumulator model."""
    return {"STEP": np.array([[value]], dtype=np.int32)}


def grpc_request(
    model: str, inputs: Inputs, version: str = "", request_id: str = "", **parameters: Parameter
) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version, id=request_id)
    for name, values in inputs.items():
        datatype = utils.np_to_triton_dtype(values.dtype)
        request.inputs.add(name=name, datatype=datatype, shape=values.shape)
        is_bytes = datatype == "BYTES"
        raw = utils.serialize_byte_tensor(values).item() if is_bytes else values.tobytes()
        request.raw_input_contents.append(raw)
    for key, value in parameters.items():
        setattr(request.parameters[key], PARAMETER_FIELDS[type(value)], value)
    return request


def json_request(inputs: Inputs, request_id: str = "", **parameters: Parameter) -> bytes:
    tensors = [
        {
            "name": name,
            "datatype": utils.np_to_triton_dtype(values.dtype),
            "shape": values.shape,
            "data": values.ravel().tolist(),
        }
        for name, values in inputs.items()
    ]
    body = {"id": request_id, "parameters": parameters}
    return json.dumps({**{k: v for k, v in body.items() if v}, "inputs": tensors}).encode()


def model_path(model: str, version: str = "") -> str:
    return f"/v2/models/{model}" + (f"/versions/{version}" if version else "")


def first_output(response: Any) -> list[Any]:
    """The elements of a ModelInferResponse's first output."""
    datatype, raw = response.outputs[0].datatype, response.raw_output_contents[0]
    if datatype == "BYTES":
        return [item.decode() for item in utils.deserialize_bytes_tensor(raw)]
    return list(np.frombuffer(raw, utils.triton_to_np_dtype(datatype)).tolist())

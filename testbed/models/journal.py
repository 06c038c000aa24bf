"""Writes down each request, whatever its inputs. The other half is `harness.journal`."""

import json
from pathlib import Path
from typing import Any

import gate
import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.log = Path(json.loads(args["model_config"])["parameters"]["log"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        entry = {
            "id": request.request_id(),
            "parameters": json.loads(request.parameters()),
            "sequence": request.correlation_id(),
            "starts": bool(request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            "ends": bool(request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            "inputs": {name: values.tolist() for name, values in inputs.items()},
        }
        with self.log.open("a") as log:
            log.write(json.dumps(entry, default=lambda text: text.decode(errors="replace")) + "\n")
        gate.wait(request)
        rows = len(next(iter(inputs.values())))
        return pb.InferenceResponse([pb.Tensor("ZERO", np.zeros((rows, 1), dtype=np.int32))])

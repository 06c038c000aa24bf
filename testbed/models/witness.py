"""Replies with the sequence id and the parameters that it was given, as JSON."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        seen = {"sequence": request.correlation_id(), "parameters": request.parameters()}
        output = np.array([json.dumps(seen).encode()], dtype=object)
        return pb.InferenceResponse([pb.Tensor("text_output", output)])

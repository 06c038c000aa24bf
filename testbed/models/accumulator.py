"""A sequence model. STATE folds in each step, so a lost, repeated or swapped step changes it.

A step that fails, by its `fail_with` parameter or the server's fault, leaves the state as it was.
"""

import json
from typing import Any

import faults
import gate
import numpy as np
import triton_python_backend_utils as pb

MODULUS = 1_000_003


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.states: dict[int | str, int] = {}
        self.marker = faults.Marker(args)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        asked = json.loads(request.parameters())
        if "gate" in asked:
            gate.wait(request)
        if (fault := asked.get("fail_with", self.marker.text())) is not None:
            return faults.failure(fault)
        sequence = request.correlation_id()
        step = int(pb.get_input_tensor_by_name(request, "STEP").as_numpy().item())
        starts = request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        state = ((0 if starts else self.states[sequence]) * 31 + step) % MODULUS
        self.states[sequence] = state
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.states[sequence]
        return pb.InferenceResponse([pb.Tensor("STATE", np.array([[state]], dtype=np.int32))])

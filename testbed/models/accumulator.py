"""A sequence model. STATE folds in each step, so a lost, repeated or swapped step changes it."""

from typing import Any

import gate
import numpy as np
import triton_python_backend_utils as pb

MODULUS = 1_000_003


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.states: dict[int | str, int] = {}

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        gate.wait(request)
        sequence = request.correlation_id()
        step = int(pb.get_input_tensor_by_name(request, "STEP").as_numpy().item())
        starts = request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        state = ((0 if starts else self.states[sequence]) * 31 + step) % MODULUS
        self.states[sequence] = state
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.states[sequence]
        return pb.InferenceResponse([pb.Tensor("STATE", np.array([[state]], dtype=np.int32))])

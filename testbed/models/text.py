"""Reverses each BYTES element and reports its length. Also fits the `generate` route."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        texts = pb.get_input_tensor_by_name(request, "text_input").as_numpy()
        backwards = np.array([text[::-1] for text in texts], dtype=object)
        lengths = np.array([len(text) for text in texts], dtype=np.int32)
        return pb.InferenceResponse(
            [pb.Tensor("text_output", backwards), pb.Tensor("length", lengths)]
        )

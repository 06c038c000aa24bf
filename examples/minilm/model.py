"""all-MiniLM-L6-v2 for Triton's Python backend: sentences in, unit vectors out."""

import json
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.tokenizer = Tokenizer.from_file(parameters["tokenizer"]["string_value"]).compile()
        options = onnxruntime.SessionOptions()
        # Both servers, the gateway and the load share one machine.
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            parameters["weights"]["string_value"], options, providers=["CPUExecutionProvider"]
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        sentences = pb.get_input_tensor_by_name(request, "SENTENCE").as_numpy().ravel()
        vectors = np.stack([self.embed(text.decode(errors="replace")) for text in sentences])
        return pb.InferenceResponse([pb.Tensor("EMBEDDING", vectors)])

    def embed(self, sentence: str) -> Any:
        # One at a time: the quantized network scales by the largest value in its batch, so a
        # sentence's vector would otherwise depend on its neighbours.
        ids = np.array([self.tokenizer.encode(sentence, padding=None).ids], dtype=np.int64)
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = self.session.run(["last_hidden_state"], feed)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

"""A decoupled repeater: one reply per word, then a final marker without data.

The word `FAIL` ends the request with an error. The word `WAIT` holds it at the request's gate.
Requests run in threads of their own, so their replies can interleave.
"""

import threading
from typing import Any

import gate
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            threading.Thread(target=self.answer, args=(request,), daemon=True).start()

    def answer(self, request: Any) -> None:
        sender = request.get_response_sender()
        text = pb.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
        for word in text.split():
            if word == b"FAIL":
                sender.send(pb.InferenceResponse(error=pb.TritonError("asked to fail")), FINAL)
                return
            if word == b"WAIT":
                gate.wait(request)
                continue
            output = pb.Tensor("text_output", np.array([word], dtype=object))
            sender.send(pb.InferenceResponse([output]))
        sender.send(flags=FINAL)

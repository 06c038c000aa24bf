"""Takes any inputs and answers at once. OUTPUT is the first element of each row of the first."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = (request.inputs()[0].as_numpy() for request in requests)
        outputs = (rows.reshape(len(rows), -1)[:, :1].astype(np.float32) for rows in inputs)
        return [pb.InferenceResponse([pb.Tensor("OUTPUT", values)]) for values in outputs]

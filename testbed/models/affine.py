"""OUTPUT = 2 * INPUT + version, which is exact for small integers.

The `on_negative` parameter makes a negative input misbehave in one chosen way.
"""

import json
import os
import signal
import time
from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.on_negative = parameters["on_negative"]["string_value"]
        self.delay = float(parameters["delay_ms"]["string_value"]) / 1000
        self.version = int(args["model_version"])

    def execute(self, requests: list[Any]) -> list[Any]:
        time.sleep(self.delay)
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        values = pb.get_input_tensor_by_name(request, "INPUT").as_numpy()
        if self.on_negative != "compute" and (values < 0).any():
            return self.misbehave()
        return pb.InferenceResponse([pb.Tensor("OUTPUT", values * 2 + self.version)])

    def misbehave(self) -> Any:
        if self.on_negative == "error":
            return pb.InferenceResponse(error=pb.TritonError("négative input: 100% refused"))
        if self.on_negative == "kill_server":
            # The stub that runs this code is tritonserver's child.
            os.kill(os.getppid(), signal.SIGKILL)
        if self.on_negative in ("kill_server", "kill_stub"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("negative input")

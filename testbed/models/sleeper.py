"""Stands in for a GPU: a batch takes (fixed_ms + row_ms * rows) / speed.

OUTPUT is the sum of each row. A request's `sleep_ms` parameter adds to its batch's time, and
its `gate` parameter holds the batch until a test lets it go.
"""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gate
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        settings = {key: value["string_value"] for key, value in parameters.items()}
        self.name = args["model_name"]
        self.fixed_ms = float(settings["fixed_ms"]) / float(settings["speed"])
        self.row_ms = float(settings["row_ms"]) / float(settings["speed"])
        self.lock = settings.get("lock")
        self.log = settings.get("log")

    @contextlib.contextmanager
    def device(self) -> Iterator[None]:
        """Models and instances that name the same lock file take turns, as on one GPU."""
        if self.lock is None:
            yield
            return
        with Path(self.lock).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [pb.get_input_tensor_by_name(request, "INPUT").as_numpy() for request in requests]
        rows = [len(values) for values in inputs]
        asked_ms = sum(json.loads(request.parameters()).get("sleep_ms", 0) for request in requests)
        with self.device():
            start = time.monotonic()
            for request in requests:
                gate.wait(request)
            time.sleep((self.fixed_ms + self.row_ms * sum(rows) + asked_ms) / 1000)
            seconds = time.monotonic() - start
        if self.log is not None:
            entry = {
                "model": self.name,
                "start": start,
                "seconds": seconds,
                "ids": [request.request_id() for request in requests],
                "rows": rows,
                "timeouts_us": [request.timeout() for request in requests],
            }
            with Path(self.log).open("a") as log:
                log.write(json.dumps(entry) + "\n")
        return [
            pb.InferenceResponse([pb.Tensor("OUTPUT", values.sum(axis=1, keepdims=True))])
            for values in inputs
        ]

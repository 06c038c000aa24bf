"""Stands in for a GPU: a batch takes (fixed_ms + row_ms * rows) / speed.

OUTPUT is the sum of each row. A request may have these parameters:

- `sleep_ms` adds to its batch's time.
- `gate` holds the batch until a test lets it go.
- `fail_with` fails this request alone with that text, after its batch has run.
- `poison` fails its batch and all later ones on this server, as a sticky CUDA error does.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faults
import gate
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        settings = {key: value["string_value"] for key, value in parameters.items()}
        self.name = args["model_name"]
        self.fixed_ms = float(settings["fixed_ms"]) / float(settings["speed"])
        self.row_ms = float(settings["row_ms"]) / float(settings["speed"])
        self.log = Path(settings["log"]) if "log" in settings else None
        self.marker = faults.Marker(args)
        # An instance is named after its group, and with several GPUs each has a group.
        pinned = re.search(r"@gpu(\d+)", args["model_instance_name"])
        self.gpu = int(pinned[1]) if pinned else 0
        lock = settings.get("lock")
        self.lock = os.open(f"{lock}.{self.gpu}", os.O_CREAT | os.O_WRONLY, 0o600) if lock else None

    @contextlib.contextmanager
    def device(self) -> Iterator[None]:
        """Models and instances that have the same lock file alternate, as on one GPU."""
        if self.lock is None:
            yield
            return
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.lock, fcntl.LOCK_UN)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [pb.get_input_tensor_by_name(request, "INPUT").as_numpy() for request in requests]
        rows = [len(values) for values in inputs]
        asked = [json.loads(request.parameters()) for request in requests]
        asked_ms = sum(each.get("sleep_ms", 0) for each in asked)
        gated = [request for request, each in zip(requests, asked, strict=True) if "gate" in each]
        is_poisoned = any(each.get("poison") for each in asked)
        with self.device():
            start = time.monotonic()
            for request in gated:
                gate.wait(request)
            if is_poisoned:
                self.marker.poison()
            if (fault := self.marker.text()) is not None:
                return [faults.failure(fault) for _ in requests]
            time.sleep((self.fixed_ms + self.row_ms * sum(rows) + asked_ms) / 1000)
            seconds = time.monotonic() - start
        if self.log is not None:
            entry = {
                "model": self.name,
                "gpu": self.gpu,
                "start": start,
                "seconds": seconds,
                "ids": [request.request_id() for request in requests],
                "rows": rows,
                "timeouts_us": [request.timeout() for request in requests],
            }
            # Opened each time, because readers take the file away.
            with self.log.open("a") as log:
                log.write(json.dumps(entry) + "\n")
        return [
            faults.failure(each["fail_with"])
            if "fail_with" in each
            else pb.InferenceResponse([pb.Tensor("OUTPUT", values.sum(axis=1, keepdims=True))])
            for values, each in zip(inputs, asked, strict=True)
        ]

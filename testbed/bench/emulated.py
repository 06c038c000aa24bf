"""Emulated GPUs for a benchmark: what their profile promises, and what they have done."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.run import Run
from bench.traffic import Ledger, Load, Outcome
from harness.address import Address
from harness.emulator import Emulator
from harness.generators import loadgen
from harness.web import fetch

PARTICLENET = "particlenet_AK4"
# For inputs of variable size. A jet has the 50 particles and 5 vertices that its timing is for.
SHAPES: Mapping[str, Mapping[str, Sequence[int]]] = {
    PARTICLENET: {
        "pf_points": [2, 50],
        "pf_features": [20, 50],
        "pf_mask": [1, 50],
        "sv_points": [2, 5],
        "sv_features": [11, 5],
        "sv_mask": [1, 5],
    }
}
PROFILES = """The T4's timings for the CMS models are fitted to the CMS collaboration's measurements
    (arXiv:2402.15366). Those of other models are assumed, and so is a V100's being twice a T4."""


@dataclass(frozen=True)
class Profile:
    """One model on one kind of GPU, where a batch takes `fixed_ms + row_ms * rows`."""

    fixed_ms: float
    row_ms: float
    max_rows: int
    row_bytes: int

    def seconds(self, rows: float) -> float:
        return (self.fixed_ms + self.row_ms * rows) / 1000

    def peak_rows_per_second(self) -> float:
        return self.max_rows / self.seconds(self.max_rows)


@dataclass(frozen=True)
class Done:
    """By a server's `batch_stats`."""

    batches: int
    rows: int
    seconds: float

    def __sub__(self, earlier: "Done") -> "Done":
        return Done(
            self.batches - earlier.batches, self.rows - earlier.rows, self.seconds - earlier.seconds
        )


def start(run: Run, gpu: str, models: Sequence[str], gpus: int = 1) -> Emulator:
    return run.lab.enter_context(Emulator(run.lab.path("emulator"), gpu.lower(), gpus, models))


def profile(server: Emulator, model: str) -> Profile:
    """As the model's configuration states it."""
    config = _get(server, model, "config")
    timing = config["parameters"]["timing"]["string_value"]
    ((fixed_ms, row_ms),) = re.findall(r"([\d.]+) ms \+ ([\d.]+) ms a row", timing)
    shapes = [SHAPES.get(model, {}).get(each["name"], each["dims"]) for each in config["input"]]
    elements = sum(math.prod(map(int, shape)) for shape in shapes)
    return Profile(float(fixed_ms), float(row_ms), config["max_batch_size"], 4 * elements)


def done(server: Emulator, model: str) -> Done:
    sizes = [
        (size["batch_size"], size["compute_infer"])
        for version in _get(server, model, "stats")["model_stats"]
        for size in version["batch_stats"]
    ]
    return Done(
        sum(time["count"] for _, time in sizes),
        sum(rows * time["count"] for rows, time in sizes),
        sum(time["ns"] for _, time in sizes) / 1e9,
    )


def send(target: Address, load: Load, server: Emulator) -> Outcome:
    """Like `traffic.send`, for models with several inputs."""
    shapes = SHAPES.get(load.model, {})
    sized = [f"--shape={name}:{','.join(map(str, dims))}" for name, dims in shapes.items()]
    ledger = Ledger([server.address], load.model)
    (report,) = loadgen(target, load.protocol, load.model, *load.flags(), *sized)
    return ledger.confirm(report)


def _get(server: Emulator, model: str, page: str) -> Any:
    return fetch(server.address.http, "GET", f"/v2/models/{model}/{page}").json()

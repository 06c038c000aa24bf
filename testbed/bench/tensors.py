"""The inputs of three physics models and random bytes, each with a model that takes them."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.traffic import Load
from harness import models
from harness.lab import Lab

JETS, EVENTS, PATCHES, RANDOM = "jets", "events", "patches", "random"
ROWS = {JETS: 8, EVENTS: 1, PATCHES: 256, RANDOM: 1}
FILES = {
    JETS: "particlenet_AK4_inputs.npz",
    EVENTS: "deepmet_inputs.npz",
    PATCHES: "protodune_patches.npz",
}
REAL = """
    The jets (ParticleNet's inputs, padded to 50 particles and 5 vertices) and the events
    (DeepMET's, padded to 4,500 particles) derive from simulated CMS events:
    `tests/samples/pfnano.root` of scikit-hep/coffea at 060992a4b70b (BSD-3-Clause, the coffea
    authors), with the jets normalised by the constants of cms-data/RecoBTag-Combined. The patches
    (48 by 48, around hits) derive from ProtoDUNE-HD run 27409:
    `sigproc/test/data/protodunehd-sp-frames-anode1.tar.bz2` of WireCell/wire-cell-toolkit at
    2ddac97fa217 (LGPL-3.0-or-later, Brookhaven National Laboratory).

    **This data may flatter the ratios.** Its preprocessing only approximates the experiments' own.
    The CMS file stores reduced precision and lacks some track details. The patches come from one
    plane of one event, without calibration. They are 90% zeros, and are sent in the order of their
    hits, so neighbours overlap: shuffled, they shrink about a quarter as much. Each request is
    compressed alone, so sending the same ones again gains nothing."""
MADE_UP = """
    **The tensors are made up**, because `--tensors` was not given: random numbers and then zeros,
    in requests of the size of ParticleNet's, DeepMET's and ProtoDUNE's. Their ratios follow from
    the chosen part of zeros, and say nothing about real data."""


@dataclass(frozen=True)
class Tensors:
    model: models.Model
    file: Path
    rows: int
    request_bytes: int

    def load(self, **settings: Any) -> Load:
        return Load(self.model.name, str(self.rows), data=self.file, **settings)


def folder(text: str) -> Path:
    if missing := [name for name in FILES.values() if not Path(text, name).is_file()]:
        raise argparse.ArgumentTypeError(f"{text} lacks {', '.join(missing)}")
    return Path(text).resolve()


def prepare(lab: Lab, source: Path | None) -> dict[str, Tensors]:
    """From the `FILES` in `source`, or else made up."""
    random = np.random.default_rng(1)

    def padded(samples: int, width: int, filled: float) -> NDArray[Any]:
        values = random.standard_normal((samples, width), np.float32)
        values[:, round(filled * width) :] = 0
        return values

    makers: dict[str, Callable[[], NDArray[Any]]] = {
        JETS: lambda: padded(64, 1220, 0.2),
        EVENTS: lambda: padded(10, 49_500, 0.16),
        PATCHES: lambda: padded(2048, 2304, 0.03),
        RANDOM: lambda: random.integers(0, 256, (16, 200_000), np.uint8),
    }
    prepared = {}
    for name, make in makers.items():
        if source and name in FILES:
            file = source / FILES[name]
        else:
            np.savez(file := lab.path(f"{name}.npz"), INPUT=make())
        with np.load(file) as arrays:
            row = {key: arrays[key][0] for key in arrays}
        size = ROWS[name] * sum(values.nbytes for values in row.values())
        prepared[name] = Tensors(_sink(name, row), file, ROWS[name], size)
    return prepared


def _sink(name: str, row: dict[str, NDArray[Any]]) -> models.Model:
    config = {
        **models.python_backend(),
        "max_batch_size": 8 * ROWS[name],
        "input": [
            models.tensor(key, "UINT8" if name == RANDOM else "FP32", *values.shape)
            for key, values in row.items()
        ],
        "output": [models.tensor("OUTPUT", "FP32", 1)],
        "dynamic_batching": {},
    }
    return models.Model(name, config, models.SOURCES / "sink.py")

"""Configurations for the fixture models in testbed/models."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from harness.components import ROOT

SOURCES = ROOT / "testbed/models"

OnNegative = Literal["compute", "error", "raise", "kill_stub", "kill_server"]


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any]  # A ModelConfig in protobuf's JSON form.
    source: Path | None  # The Python backend's model.py; an ensemble has none.
    versions: tuple[int, ...] = (1,)

    def install(self, repository: Path) -> None:
        """Writes the model into a repository, replacing whatever had its name."""
        folder = repository / self.name
        shutil.rmtree(folder, ignore_errors=True)
        config = {"name": self.name, "version_policy": {"all": {}}, **self.config}
        for version in self.versions:
            (folder / str(version)).mkdir(parents=True)
            if self.source is not None:
                shutil.copy(self.source, folder / str(version) / "model.py")
                for helper in ("faults.py", "gate.py"):
                    shutil.copy(SOURCES / helper, folder / str(version))
        message = json_format.ParseDict(config, model_config_pb2.ModelConfig())
        (folder / "config.pbtxt").write_text(text_format.MessageToString(message))


def tensor(name: str, datatype: str, *dims: int) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": dims}


def python_backend(instances: int = 1, **parameters: object) -> dict[str, Any]:
    """The part of a configuration that all Python models share. `None` leaves a parameter out."""
    return {
        "backend": "python",
        "instance_group": [{"kind": "KIND_CPU", "count": instances}],
        "parameters": {
            key: {"string_value": str(value)}
            for key, value in parameters.items()
            if value is not None
        },
    }


def affine(
    name: str = "affine",
    *,
    versions: tuple[int, ...] = (1,),
    datatype: str = "FP32",
    max_batch_size: int = 8,
    delay_ms: float = 0,
    on_negative: OnNegative = "compute",
) -> Model:
    """OUTPUT [-1] = 2 * INPUT [-1] + version. Another `datatype` gives another signature."""
    config = {
        **python_backend(on_negative=on_negative, delay_ms=delay_ms),
        "max_batch_size": max_batch_size,
        "input": [tensor("INPUT", datatype, -1)],
        "output": [tensor("OUTPUT", datatype, -1)],
        "dynamic_batching": {},
    }
    return Model(name, config, SOURCES / "affine.py", versions)


def broken(name: str = "broken") -> Model:
    """Fails to load."""
    return Model(name, affine().config, SOURCES / "broken.py")


def ensemble(name: str = "twice", step: str = "affine") -> Model:
    """Applies version 1 of an affine model twice: OUTPUT = 4 * INPUT + 3."""
    steps = [
        {
            "model_name": step,
            "model_version": 1,
            "input_map": {"INPUT": source},
            "output_map": {"OUTPUT": target},
        }
        for source, target in [("INPUT", "between"), ("between", "OUTPUT")]
    ]
    config = {
        "platform": "ensemble",
        "max_batch_size": 8,
        "input": [tensor("INPUT", "FP32", -1)],
        "output": [tensor("OUTPUT", "FP32", -1)],
        "ensemble_scheduling": {"step": steps},
    }
    return Model(name, config, None)


def wrapper(name: str, step: Model) -> Model:
    """An ensemble whose only step is this model, with the same inputs and outputs."""
    maps = {
        f"{side}_map": {each["name"]: each["name"] for each in step.config[side]}
        for side in ("input", "output")
    }
    config = {
        "platform": "ensemble",
        **{key: step.config[key] for key in ("max_batch_size", "input", "output")},
        "ensemble_scheduling": {"step": [{"model_name": step.name, "model_version": 1, **maps}]},
    }
    return Model(name, config, None)


def text(name: str = "text") -> Model:
    """BYTES without batching: `text_output` is `text_input` backwards, beside its `length`."""
    config = {
        **python_backend(),
        "input": [tensor("text_input", "STRING", -1)],
        "output": [tensor("text_output", "STRING", -1), tensor("length", "INT32", -1)],
    }
    return Model(name, config, SOURCES / "text.py")


def words(name: str = "words") -> Model:
    """Decoupled: one `text_output` reply for each word of `text_input`."""
    config = {
        **python_backend(),
        "input": [tensor("text_input", "STRING", 1)],
        "output": [tensor("text_output", "STRING", 1)],
        "model_transaction_policy": {"decoupled": True},
    }
    return Model(name, config, SOURCES / "words.py")


def accumulator(name: str = "accumulator", *, slots: int = 8, idle_seconds: float = 60) -> Model:
    """A sequence model: STATE = (31 * STATE + STEP) % 1,000,003, for `slots` sequences at once."""
    config = {
        **python_backend(),
        "max_batch_size": slots,
        "input": [tensor("STEP", "INT32", 1)],
        "output": [tensor("STATE", "INT32", 1)],
        "sequence_batching": {
            "max_sequence_idle_microseconds": int(idle_seconds * 1e6),
            "oldest": {"max_candidate_sequences": slots},
        },
    }
    return Model(name, config, SOURCES / "accumulator.py")


def sleeper(
    name: str = "sleeper",
    *,
    fixed_ms: float = 2,
    row_ms: float = 0,
    speed: float = 1,
    width: int = 4,
    max_batch_size: int = 64,
    instances: int = 1,
    gpus: int = 1,
    preferred_sizes: Sequence[int] = (),
    priority_levels: int = 0,
    queue_delay_us: int = 0,
    queue_size: int = 0,
    queue_timeout_us: int = 0,
    lock: Path | None = None,
    log: Path | None = None,
) -> Model:
    """A pretend GPU. OUTPUT [1] is the sum of INPUT [width].

    A `width` of -1 takes any, and Triton then merges only requests of equal width. A request
    without a priority has the last of the `priority_levels`. A `queue_size` or `queue_timeout_us`
    of 0 means no limit.

    As in Triton, each of the `gpus` gets `instances` of its own. Models that name the same `lock`
    share those GPUs. The gateway sees only CPU instances, so it must be told a server's `gpus`.

    `log` gets a JSON line per batch that ran: model, gpu, start (on the monotonic clock), seconds,
    and lists of its requests' ids, rows and timeouts_us. `read_batches` reads it back.
    """
    settings = dict(fixed_ms=fixed_ms, row_ms=row_ms, speed=speed, lock=lock, log=log)
    config = {
        **python_backend(instances, **settings),
        "max_batch_size": max_batch_size,
        "input": [tensor("INPUT", "FP32", width)],
        "output": [tensor("OUTPUT", "FP32", 1)],
        "dynamic_batching": {
            "preferred_batch_size": list(preferred_sizes),
            "priority_levels": priority_levels,
            "default_priority_level": priority_levels,
            "max_queue_delay_microseconds": queue_delay_us,
            "default_queue_policy": {
                "max_queue_size": queue_size,
                "default_timeout_microseconds": queue_timeout_us,
                # Any queue policy stops Triton 2.51 from staging batches ahead. Its batcher then
                # misses wake-ups, and idles for up to 500 ms with requests waiting.
                "allow_timeout_override": queue_timeout_us > 0,
            },
        },
    }
    if gpus > 1:
        (group,) = config["instance_group"]
        config["instance_group"] = [{**group, "name": f"{name}@gpu{gpu}"} for gpu in range(gpus)]
    return Model(name, config, SOURCES / "sleeper.py")


def read_batches(log: Path) -> list[dict[str, Any]]:
    """The finished batches in a sleeper's log."""
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

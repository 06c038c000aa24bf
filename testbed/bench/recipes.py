"""The models that a pool's servers hold."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness import models
from harness.models import Model

# From a server's speed, its batch log and its device's lock file.
Recipe = Callable[[float, Path, Path], Sequence[Model]]

# A row of `ensemble` is done in two parts, in proportion to the steps' times.
STEP_COSTS = {"first": 1 / 3, "second": 2 / 3}


def sleeper(**settings: Any) -> Recipe:
    return lambda speed, log, _: [models.sleeper(speed=speed, log=log, **settings)]


def _steps(speed: float, log: Path, lock: Path) -> list[Model]:
    """On one device. The second takes twice as long as the first."""
    common: dict[str, Any] = dict(fixed_ms=12, row_ms=0.5, max_batch_size=32, log=log, lock=lock)
    return [
        models.sleeper("first", speed=speed, **common),
        models.sleeper("second", speed=speed / 2, width=1, **common),
    ]


def ensemble(speed: float, log: Path, lock: Path) -> list[Model]:
    first, second = _steps(speed, log, lock)
    chain = models.ensemble("chain").config
    steps = [
        {**step, "model_name": model.name}
        for step, model in zip(chain["ensemble_scheduling"]["step"], (first, second), strict=True)
    ]
    config = {
        **chain,
        "max_batch_size": first.config["max_batch_size"],
        "input": first.config["input"],
        "output": second.config["output"],
        "ensemble_scheduling": {"step": steps},
    }
    return [first, second, Model("chain", config, None)]

"""Pools as sites set them up: several models that share each server's GPUs."""

from dataclasses import asdict, dataclass
from pathlib import Path

from bench.pool import Pool
from bench.run import Run
from harness import models
from harness.models import Model


@dataclass(frozen=True)
class Sleeper:
    """Arguments of `models.sleeper`."""

    name: str
    fixed_ms: float
    row_ms: float
    max_batch_size: int = 64
    instances: int = 1
    preferred_sizes: tuple[int, ...] = ()
    queue_delay_us: int = 0

    def seconds(self, rows: float) -> float:
        """Of a batch at speed 1."""
        return (self.fixed_ms + self.row_ms * rows) / 1000

    def __str__(self) -> str:
        sizes = " and ".join(map(str, self.preferred_sizes))
        facts = [
            f"{self.fixed_ms:g} + {self.row_ms:g} * rows ms",
            f"up to {self.max_batch_size} rows",
            f"{self.instances} instances" if self.instances > 1 else "",
            f"preferred sizes {sizes}" if sizes else "",
            f"a delay of {self.queue_delay_us / 1000:g} ms" if self.queue_delay_us else "",
        ]
        return f"`{self.name}` ({', '.join(filter(None, facts))})"


@dataclass(frozen=True)
class Layout:
    """Every server has every model. A batch holds its GPU's lock while it sleeps."""

    speeds: tuple[float, ...]
    models: tuple[Sleeper, ...]
    gpus: int = 1  # Of each server.

    @property
    def names(self) -> list[str]:
        return [model.name for model in self.models]

    @property
    def costs(self) -> dict[str, float]:
        """Of a row, in rows of the first model."""
        return {model.name: model.row_ms / self.models[0].row_ms for model in self.models}

    def recipe(self, speed: float, log: Path, lock: Path) -> list[Model]:
        return [
            models.sleeper(**asdict(model), speed=speed, gpus=self.gpus, log=log, lock=lock)
            for model in self.models
        ]

    def start(self, run: Run) -> Pool:
        return Pool(run, self.speeds, self.recipe, self.costs, self.gpus)

    def rates(self, load: float, mean_rows: float) -> dict[str, float]:
        """Requests a second that, unbatched, take `load` of the GPUs, evenly for each model."""
        each = load * sum(self.speeds) * self.gpus / len(self.models)
        return {model.name: each / model.seconds(mean_rows) for model in self.models}

    def __str__(self) -> str:
        gpus = "one GPU" if self.gpus == 1 else f"{self.gpus} GPUs"
        speeds = ", ".join(f"{speed:g}" for speed in self.speeds)
        return (
            f"{len(self.speeds)} servers of {gpus} each, at speeds {speeds}, with batches at "
            f"speed 1 of {', '.join(map(str, self.models))}"
        )


_THREE = (
    Sleeper("jets", 4, 2),
    Sleeper("taus", 6, 3, preferred_sizes=(16, 32), queue_delay_us=2000),
    Sleeper("met", 2, 1, instances=2),
)
SITES = {
    "unequal-servers": Layout((1, 2, 4), _THREE),
    "equal-servers": Layout((2, 2, 2), _THREE),
    "four-gpus": Layout((1, 2, 2), (Sleeper("tracks", 8, 6),), gpus=4),
}

# A model for each of two tenants, and one for a third.
OWN_MODELS = Layout(
    (1, 1), (Sleeper("costly", 4, 3, instances=2), Sleeper("cheap", 2, 0.5, max_batch_size=16))
)
THIRD = Sleeper("third", 10, 1, max_batch_size=32)

"""What queueing theory expects of threads that alternate between computing and calling one GPU."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench.emulated import Profile


@dataclass(frozen=True)
class ClosedNetwork:
    """The machine-repairman model, with a server that batches and so gains from a backlog."""

    gpu: Profile
    rows: int  # Of a request.
    compute: float  # Seconds between a reply and the same thread's next request.

    def unloaded(self) -> float:
        """Requests a second of a thread that never queues."""
        return 1 / (self.compute + self.gpu.seconds(self.rows))

    def saturating_threads(self) -> float:
        """Where the two bounds on throughput cross: no queueing, and a GPU at its peak."""
        return self.gpu.peak_rows_per_second() / self.rows / self.unloaded()

    def throughput(self, threads: int) -> float:
        """Requests a second, from the balance equations of the number that are at the GPU."""
        rates = [self._service_rate(present) for present in range(1, threads + 1)]
        # In logarithms, since the products overflow with a few hundred threads.
        steps = (math.log((threads - n) / self.compute / rate) for n, rate in enumerate(rates))
        logs = list(itertools.accumulate(steps, initial=0.0))
        top = max(logs)
        weights = [math.exp(each - top) for each in logs]
        return sum(w * rate for w, rate in zip(weights[1:], rates, strict=True)) / sum(weights)

    def _service_rate(self, present: int) -> float:
        """Half of those present are in the running batch, while the others gather for the next."""
        batch = min(max(1, present / 2), self.gpu.max_rows // self.rows)
        return batch / self.gpu.seconds(batch * self.rows)


def crossing(xs: Sequence[float], ys: Sequence[float], level: float) -> float | None:
    """Where a falling curve last passes below `level`, by linear interpolation."""
    for (x0, y0), (x1, y1) in reversed(list(itertools.pairwise(zip(xs, ys, strict=True)))):
        if y0 >= level > y1:
            return x0 + (x1 - x0) * (y0 - level) / (y0 - y1)
    return None

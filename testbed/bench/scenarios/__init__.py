"""One module for each benchmark."""

from bench.scenarios import (
    bystander,
    cold_start,
    cost,
    memory,
    mixed_pool,
    overload,
    rescue,
    saturation,
)

_MODULES = (cost, mixed_pool, saturation, cold_start, overload, rescue, memory, bystander)
BENCHMARKS = {module.BENCHMARK.name: module.BENCHMARK for module in _MODULES}

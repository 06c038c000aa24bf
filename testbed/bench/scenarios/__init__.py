"""One module for each benchmark."""

from bench.scenarios import (
    bystander,
    caps,
    cold_start,
    cost,
    light_latency,
    memory,
    mixed_pool,
    overload,
    rescue,
    saturation,
    shares,
)

_MODULES = (cost, mixed_pool, saturation, cold_start, overload, rescue, memory, bystander)
_TENANTS = (shares, light_latency, caps)
BENCHMARKS = {module.BENCHMARK.name: module.BENCHMARK for module in (*_MODULES, *_TENANTS)}

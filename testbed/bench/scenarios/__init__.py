"""One module for each benchmark."""

from bench.scenarios import (
    bystander,
    caps,
    chaos,
    cold_start,
    cost,
    decision_cost,
    generator_scale,
    generators,
    light_latency,
    memory,
    mixed_pool,
    overload,
    replicas,
    rescue,
    saturation,
    shares,
)

_MODULES = (cost, mixed_pool, saturation, cold_start, overload, rescue, memory, bystander)
_TENANTS = (shares, light_latency, caps, replicas)
_LOADGEN = (generators, generator_scale)
_TESTBED = (chaos, decision_cost)
BENCHMARKS = {
    module.BENCHMARK.name: module.BENCHMARK
    for module in (*_MODULES, *_TENANTS, *_LOADGEN, *_TESTBED)
}

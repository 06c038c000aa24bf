"""One module for each benchmark."""

from bench.scenarios import (
    added_latency,
    aftermath,
    bystander,
    caps,
    chaos,
    cold_start,
    connections,
    cost,
    decision_cost,
    far_client,
    fit,
    generator_scale,
    generators,
    job_burst,
    join,
    knee,
    light_latency,
    link,
    memory,
    migration,
    mixed_pool,
    overload,
    pipelined,
    preemption,
    replicas,
    rescue,
    saturation,
    scale,
    shapes,
    shares,
    sharing,
    sites,
)

_HOP = (cost, added_latency, far_client, connections, link, join)
_MODULES = (mixed_pool, saturation, cold_start, overload, rescue, memory, aftermath, bystander)
_SCHEDULING = (shapes, job_burst, preemption, pipelined)
_TENANTS = (shares, light_latency, caps, replicas)
_LOADGEN = (generators, generator_scale)
_TESTBED = (chaos, decision_cost)
_QUESTIONS = (sites, knee, fit, sharing, migration, scale)
BENCHMARKS = {
    module.BENCHMARK.name: module.BENCHMARK
    for module in (*_HOP, *_MODULES, *_SCHEDULING, *_TENANTS, *_LOADGEN, *_TESTBED, *_QUESTIONS)
}

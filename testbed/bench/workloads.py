"""Several workloads in one loadgen, so that one histogram covers them all."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.run import Run
from harness.address import Address
from harness.gateway import toml_value
from harness.loadgen import RESULT, Loadgen
from harness.waiting import PATIENCE

Workload = Mapping[str, object]  # A table of docs/scenarios.md.


def generate(
    run: Run, target: Address, workloads: Sequence[Workload], seconds: float, seed: int = 1
) -> dict[str, Any]:
    """loadgen's report, over gRPC and without a warm-up."""
    scenario = {
        "url": target.grpc,
        "protocol": "grpc",
        "seed": seed,
        "warmup": "0ms",
        "duration": f"{round(seconds * 1000)}ms",
        "workload": list(workloads),
    }
    arguments = ["run", "--scenario=scenario.toml", f"--json={RESULT}"]
    loadgen = Loadgen(run.lab.path("loadgen"), arguments)
    lines = (f"{key} = {toml_value(value)}\n" for key, value in scenario.items())
    (loadgen.folder / "scenario.toml").write_text("".join(lines))
    with loadgen:
        loadgen.wait(seconds + PATIENCE)
        return loadgen.finish().level

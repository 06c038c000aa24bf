"""LIGO's hermes and the CMS analysts' coffea get through the gateway what they get directly."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import models
from harness.address import split
from harness.components import clients_python
from harness.process import Process

JOBS = Path(__file__).with_name("clients")
DURATIONS = ["queue", "compute_input", "compute_infer", "compute_output", "request"]


def streaming_models():
    """hermes streams only to an ensemble whose first step declares a state and feeds another."""
    accumulator = models.accumulator("snapshotter")
    state = {"input_name": "KEPT", "output_name": "NEXT", "data_type": "TYPE_INT32", "dims": [1]}
    tensors = {
        "max_batch_size": 0,
        "input": [models.tensor("STEP", "INT32", 1, 1)],
        "output": [models.tensor("STATE", "INT32", 1, 1)],
    }
    batching = {"max_sequence_idle_microseconds": 60_000_000, "direct": {}, "state": [state]}
    config = {**accumulator.config, **tensors, "sequence_batching": batching}
    steps = [
        ("snapshotter", {"STEP": "STEP"}, {"STATE": "snapshot"}),
        ("detector", {"INPUT": "snapshot"}, {"OUTPUT": "STATE"}),
    ]
    scheduling = [
        {"model_name": name, "model_version": 1, "input_map": inputs, "output_map": outputs}
        for name, inputs, outputs in steps
    ]
    ensemble = {"platform": "ensemble", **tensors, "ensemble_scheduling": {"step": scheduling}}
    return [
        replace(accumulator, config=config),
        models.affine("detector", datatype="INT32"),
        models.Model("streaming", ensemble, None),
    ]


@pytest.fixture(scope="module")
def pool(module_lab):
    clients_python()
    held = [models.sleeper(fixed_ms=5, max_batch_size=1), models.affine(versions=(1, 2))]
    servers = module_lab.tritons(2, *held, *streaming_models())
    gateway = module_lab.front(*servers)
    return SimpleNamespace(gateway=gateway, addresses=(servers[0].address, gateway.address))


def run(lab, job, *arguments):
    command = [clients_python(), JOBS / f"{job}_job.py", *map(str, arguments)]
    with Process(lab.path(job), command) as process:
        assert process.wait() == 0, process.log()
        return json.loads(process.output())


def test_hermes_sends_200_requests_at_once(pool, lab):
    real, ours = (run(lab, "hermes", "requests", x.grpc, "sleeper", 200) for x in pool.addresses)
    assert real == {"outputs": [[number + 6] for number in range(200)], "errors": []}
    assert ours == real


def test_hermes_streams_steps_without_waiting(pool, lab):
    real, ours = (run(lab, "hermes", "steps", x.grpc, "streaming", 200) for x in pool.addresses)
    assert (real["outputs"][:4], real["errors"]) == ([[1], [3], [67], [2053]], [])
    assert ours == real


def test_hermes_monitors_the_pool_as_one_server(pool, lab):
    for address in pool.addresses:
        rows = run(lab, "hermes", "monitor", address.grpc, "sleeper", 50, split(address.metrics)[1])
        totals = {key: sum(int(row[key]) for row in rows) for key in ("count", *DURATIONS)}
        assert totals["count"] > 50
        # Each execution sleeps for 5 ms.
        assert totals["request"] >= totals["compute_infer"] >= 50 * 5000
        assert all(int(row[key]) >= 0 for row in rows for key in totals)


def test_coffea_splits_its_events_by_the_models_batch_size(pool, lab):
    real, ours = (run(lab, "coffea", x.grpc, "affine", 1, 203) for x in pool.addresses)
    assert {chunk["batch_size"] for chunk in real} == {8}
    numbers = [number for chunk in real for row in chunk["outputs"] for number in row]
    assert numbers == [2 * number + 1 for number in range(4 * 203)]
    assert ours == real

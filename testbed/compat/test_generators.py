"""perf_analyzer and loadgen through the gateway, checked against real Triton's own counters."""

import os
import subprocess
import sys

import pytest

from harness import components, models
from harness.generators import loadgen, perf_analyzer
from harness.waiting import wait_until


@pytest.mark.parametrize(
    ("protocol", "count", "flags"),
    [("grpc", 1, []), ("http", 1, []), ("grpc", 2, ["--streaming", "--async"])],
    ids=["grpc", "http", "stream-two-servers"],
)
def test_perf_analyzers_server_side_columns_are_right(lab, protocol, count, flags):
    log = lab.path("batches")
    servers = lab.tritons(count, models.sleeper(fixed_ms=20, max_batch_size=1, log=log))
    gateway = lab.front(*servers)
    flags = [*flags, "--concurrency-range=4", "--request-count=60", "--input-data=zero"]
    (row,) = perf_analyzer(gateway.address, protocol, "sleeper", *flags)

    # perf_analyzer subtracts two readings of the statistics, so stale ones would give zeros.
    batches = [batch["seconds"] * 1e6 for batch in models.read_batches(log)]
    assert len(batches) == 60
    assert row["Inferences/Second"] > 0
    entries = [server.statistics("sleeper")[0]["inference_stats"] for server in servers]
    for column, name in (("Server Compute Infer", "compute_infer"), ("Server Queue", "queue")):
        mean_us = sum(entry[name]["ns"] for entry in entries) / 60 / 1000
        assert row[column] == pytest.approx(mean_us, rel=0.1, abs=1000)
    assert row["Server Compute Infer"] >= min(batches)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("twice", ["--shape=INPUT:5", "-b", "3", "--concurrency-range=4"]),
        ("text", ["--shape=text_input:2", "--request-rate-range=200"]),
    ],
    ids=["closed-loop", "open-loop-strings"],
)
def test_loadgen_counts_what_triton_counts(site, protocol, model, flags):
    before = site.first.successes(model)
    (level,) = loadgen(
        site.gateway.address, protocol, model, *flags, "--request-count=50", "--warmup=0s"
    )
    assert (level["requests"], level["errors"]) == (50, {})
    wait_until(lambda: site.first.successes(model) >= before + 50, "Triton's own count")
    assert site.first.successes(model) == before + 50


def test_the_minilm_example():
    components.triton_home()
    example = [sys.executable, "examples/minilm/embed.py", "--duration=1s"]
    environment = {**os.environ, "PYTHONPATH": "testbed"}
    run = subprocess.run(
        example, cwd=components.ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    lines = run.stdout.splitlines()
    assert "protons" in lines[1], "the sentence on the question's subject should rank first"
    assert "bit for bit" in run.stdout
    served = [int(line.split()[-2]) for line in lines if " served " in line]
    assert len(served) == 2
    assert min(served) > 0

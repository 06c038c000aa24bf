"""What loadgen reports when a server fails, stalls or falls behind."""

import signal
import time
from functools import partial

import pytest

from harness import models
from harness.emulator import Emulator
from harness.gateway import one_pool
from harness.metrics import total
from measuring import (
    FAILED,
    INTERRUPTED,
    NO_WARMUP,
    SLOW_MS,
    WAYS,
    all_warnings,
    exported,
    held_at,
    histogram_of,
    launch,
    run,
    warnings,
    write,
)

FLOATS = ["-m", "floats", "--shape=X:4"]
CAUSES = {"grpc": "INTERNAL", "stream": "stream error", "http": "HTTP 500", "json": "HTTP 500"}


@pytest.mark.parametrize("way", WAYS)
def test_errors_are_counted_by_cause_and_the_run_goes_on(lab, subject, way):
    data = write(lab, "data.json", {"data": [{"INPUT": [n]} for n in (1, -1, 2)]})
    flags = ["-m", "affine", "--input-data", data, "--request-count=30", "--concurrency-range=3"]
    process = run(lab, subject, *flags, way=way)
    assert (process.level["requests"], process.level["errors"]) == (20, {CAUSES[way]: 10})
    assert process.level["error_latency_ms"][CAUSES[way]]["p50"] > 0
    assert "négative input: 100% refused" in process.said()


@pytest.mark.parametrize("way", ["grpc", "stream", "http"])
def test_timeouts_are_one_cause_with_their_latency(lab, subject, way):
    gate = lab.gate()
    flags = [held_at(gate), "--timeout=50ms"]
    flags += ["--request-count=20", "--concurrency-range=5"]
    process = run(lab, subject, *FLOATS, *flags, way=way, status=FAILED)
    gate.open()
    run(lab, subject, *FLOATS, "--request-count=1")
    assert "no request succeeded" in process.log()
    assert process.level["errors"] == {"timeout": 20}
    assert process.level["error_latency_ms"]["timeout"]["min"] >= 49


def test_a_timeout_fails_no_other_request(lab, subject):
    """The gate keeps replies from meeting the cancellations, which can crash Triton."""
    gate = lab.gate()
    flags = [held_at(gate), "--timeout=200ms"]
    flags += ["--request-rate-range=100", "--request-count=60"]
    process = run(lab, subject, *FLOATS, *flags, status=FAILED)
    gate.open()
    run(lab, subject, *FLOATS, "--request-count=1")
    assert process.level["errors"].keys() == {"timeout"}


@pytest.mark.parametrize("way", ["grpc", "stream", "http"])
def test_the_run_outlasts_a_restart_of_the_server(lab, way):
    def await_replies():
        served = partial(total, emulator.address.metrics, "nv_inference_request_success")
        process.wait_for(lambda: served() >= 5, "some replies")

    emulator = lab.enter_context(Emulator(lab.path("emulator"), models=["echo"]))
    flags = ["-m", "echo", "--shape=INPUT:4", "--request-rate-range=100", "--duration=1h"]
    process = launch(lab, emulator, *flags, NO_WARMUP, way=way)
    await_replies()
    emulator.kill()
    time.sleep(0.2)
    emulator.start()
    await_replies()
    process.signal(signal.SIGINT)
    level = process.finish(INTERRUPTED).level
    assert level["errors"]["connection"] > 0
    assert level["requests"] >= 6


@pytest.mark.parametrize("cap", [[], ["--max-in-flight=2"]], ids=["uncapped", "capped"])
def test_a_frozen_server_shows_in_open_loop_latency(lab, subject, journal, cap):
    flags = ["--request-rate-range=100", "--request-count=100", *cap]
    process = launch(lab, subject, *FLOATS, *flags)
    process.wait_for(journal.entries, "the first request")
    subject.signal(signal.SIGSTOP)
    try:
        time.sleep(0.8)
    finally:
        subject.signal(signal.SIGCONT)
    level = process.finish().level
    # Of the 80 requests that were due meanwhile, the first 10 waited 700 ms or more.
    assert (level["requests"], level["errors"]) == (100, {})
    assert level["latency_ms"]["p90"] > 600
    if cap:
        assert level["service_ms"]["p90"] < level["latency_ms"]["p90"] / 2


@pytest.mark.parametrize(
    "length",
    [["--duration=750ms"], ["--request-count=75"], ["-p", 250, "-r", 3]],
    ids=["duration", "count", "windows"],
)
def test_a_queue_that_never_stops_growing_is_called_out(lab, subject, length):
    process = run(lab, subject, "-m", "slow", "--request-rate-range=100", NO_WARMUP, *length)
    assert "queue_growing" in warnings(process.level)
    assert "never stopped growing" in process.said()
    assert process.level["requests_per_second"] <= 1000 / SLOW_MS + 1


def test_a_backlog_is_not_blamed_on_the_network(lab, subject):
    flags = ["--request-rate-range=200", "--duration=250ms", NO_WARMUP]
    split = run(lab, subject, "-m", "slow", *flags).level["split_ms"]
    assert split["server_queue"] > 2 * split["network"]


def test_a_light_load_has_no_warning_and_leaves_its_warm_up_out(lab, subject, journal):
    flags = ["--request-rate-range=40", "--warmup=250ms", "--duration=500ms"]
    level = run(lab, subject, *FLOATS, *flags).level
    assert (level["requests"], len(journal.entries())) == (20, 30)
    assert level["requests_per_second_ci95"] >= 0
    assert all_warnings(level) <= {"generator_limited"}


def test_a_counted_warm_up_is_left_out(lab, subject, journal):
    level = run(lab, subject, *FLOATS, "--warmup-request-count=7", "--request-count=5").level
    assert (level["requests"], len(journal.entries())) == (5, 12)


def test_a_generator_that_was_held_up_says_so(lab, subject, journal):
    process = launch(lab, subject, *FLOATS, "--request-rate-range=100", "--request-count=60")
    process.wait_for(journal.entries, "the first request")
    process.signal(signal.SIGSTOP)
    time.sleep(0.5)
    process.signal(signal.SIGCONT)
    level = process.finish().level
    assert "generator_limited" in all_warnings(level)
    assert level["latency_ms"]["max"] > 450


def test_the_histogram_is_that_of_every_request(lab, subject):
    flags = ["--concurrency-range=8", "--request-count=300", "--max-threads=2"]
    process = run(lab, subject, *FLOATS, *flags, "--profile-export-file=times.json")
    assert process.level["histogram_us"] == histogram_of(exported(process.folder / "times.json"))


@pytest.mark.parametrize("way", ["grpc", "stream", "http"])
def test_the_latency_split_through_the_gateway(lab, subject, way):
    gateway = lab.gateway(one_pool(subject.address, window=2))
    flags = ["-m", "slow", "--concurrency-range=8", "--request-count=24"]
    level = run(lab, gateway, *flags, way=way).level
    split = level["split_ms"]
    assert sum(filter(None, split.values())) == pytest.approx(level["latency_ms"]["mean"], rel=0.1)
    assert split["compute"] >= SLOW_MS
    assert split["server_queue"] > 0
    # A stream's messages have no headers in which the gateway could tell its time.
    waited = split["network" if way == "stream" else "gateway_queue"]
    assert waited > split["compute"]


def test_an_ensembles_compute_time_counts_every_step(lab):
    server = lab.triton(models.affine(delay_ms=SLOW_MS), models.ensemble())
    flags = ["-m", "twice", "--shape=INPUT:2", "--warmup-request-count=1", "--request-count=5"]
    level = run(lab, server, *flags).level
    assert level["split_ms"]["gateway_queue"] is None
    assert level["split_ms"]["compute"] >= 2 * SLOW_MS

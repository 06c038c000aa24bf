"""A server that fails, freezes or dies shows for what it is, in the terminal and in the files."""

import signal
import time
from contextlib import contextmanager

import pytest

from harness import models
from harness.emulator import Emulator
from harness.loadgen import RESULT
from harness.metrics import total
from measuring import (
    FAILED,
    INCOMPLETE,
    INTERRUPTED,
    MISSED,
    NO_WARMUP,
    accounted,
    all_warnings,
    held_at,
    launch,
    read_csv,
    troubles,
    write,
)

RATE = 50
ECHO = ["-m", "echo", "--shape=INPUT:4"]
SLEEPER = ["-m", "sleeper"]
# Windows never agree, so all six run and the last three are the measured time.
WINDOWS = ["--measurement-interval=250", "--max-trials=6", "--stability-percentage=1e-6"]
# The flags of a level, and how many requests are served before the outage.
MOMENTS = {
    "warm-up": (["--warmup=1s", "--duration=500ms"], 3),
    "early": (WINDOWS, 3),
    "last": (["--request-count=60"], 30),
}
FREEZE = 0.8


@pytest.fixture(scope="module")
def batches(module_lab):
    return module_lab.path("batches")


@pytest.fixture(scope="module")
def triton(module_lab, batches):
    return module_lab.triton(models.sleeper(log=batches))


def start_emulator(lab):
    return lab.enter_context(Emulator(lab.path("emulator"), models=["echo"]))


def answered_by(server):
    """Triton counts a Python model's refusals among its successes."""
    return total(server.address.metrics, "nv_inference_request_success")


def served_in(batches):
    return sum(len(batch["rows"]) for batch in models.read_batches(batches))


def await_answers(process, server, count):
    process.wait_for(lambda: answered_by(server) >= count, f"{count} replies")


@contextmanager
def failing(server):
    server.fail("the GPU has fallen off the bus")
    try:
        yield
    finally:
        server.heal()


def slowest(level):
    """In milliseconds. A busy machine can cause a true stall."""
    return max(x["max"] for x in (level["latency_ms"], *level["error_latency_ms"].values()))


def freeze(server):
    server.signal(signal.SIGSTOP)
    try:
        time.sleep(FREEZE)
    finally:
        server.signal(signal.SIGCONT)


def launch_at(lab, server, model, moment, *flags):
    """Returns at the moment for the outage."""
    length, replies = MOMENTS[moment]
    before = answered_by(server)
    judged = ["--require=errors<=0", "--csv=table.csv"]
    process = launch(lab, server, *model, f"--request-rate-range={RATE}", *length, *judged, *flags)
    await_answers(process, server, before + replies)
    return process


def assert_failures_show(process):
    """Returns the numbers of requests served and failed."""
    level = process.level
    served, failed, cancelled = accounted(level)
    assert (failed > 0, cancelled) == (True, 0)
    assert f"{failed} of {level['sent']} requests failed" in troubles(process)
    assert "'errors<=0' fails" in troubles(process)
    assert f"{failed} failed" in process.output()
    row = read_csv(process.folder / "table.csv")[0]
    assert (int(row["errors"]), int(row["sent"])) == (failed, level["sent"])
    return served, failed


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_server_that_fails_for_a_while(lab, triton, batches, moment):
    before = served_in(batches), answered_by(triton)
    process = launch_at(lab, triton, SLEEPER, moment)
    with failing(triton):
        await_answers(process, triton, answered_by(triton) + 4)
    served, failed = assert_failures_show(process.finish(MISSED))
    assert served_in(batches) - before[0] == served
    assert answered_by(triton) - before[1] == served + failed


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_server_that_freezes(lab, moment):
    server = start_emulator(lab)
    process = launch_at(lab, server, ECHO, moment, "--timeout=300ms")
    freeze(server)
    served, _ = assert_failures_show(process.finish(MISSED))
    assert served <= answered_by(server)
    assert process.level["errors"].keys() == {"timeout"}
    assert "a stall" in troubles(process)
    assert "a stall" in process.output()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_server_that_dies(lab, moment):
    log = lab.path("batches")
    server = lab.triton(models.sleeper(log=log))
    process = launch_at(lab, server, SLEEPER, moment)
    server.kill()
    status = process.wait()
    assert status == (MISSED if process.level["requests"] else FAILED)
    served, _ = assert_failures_show(process)
    assert 0 < served <= served_in(log)


def test_a_freeze_that_fails_no_request_is_a_stall(lab):
    server = start_emulator(lab)
    process = launch_at(lab, server, ECHO, "last")
    freeze(server)
    assert accounted(process.finish().level) == (60, 0, 0)
    assert "stall" in all_warnings(process.level)
    assert "a stall" in troubles(process)


def test_one_failure_between_rare_requests_is_no_stall(lab, subject):
    data = write(lab, "data.json", {"data": [{"INPUT": [n]} for n in (1, 1, -1, 1)]})
    flags = ["-m", "affine", "--input-data", data, "--request-rate-range=2", "--request-count=4"]
    level = launch(lab, subject, *flags).finish().level
    assert accounted(level) == (3, 1, 0)
    assert "stall" not in all_warnings(level) or slowest(level) > 200


JOBS = (
    '[[workload]]\nmodel = "floats"\nshapes = { X = [4] }\njobs = 2\nthreads = 2\ncompute = "1ms"'
)
MODES = {
    "closed": ("grpc", ["--concurrency-range=4"]),
    "open": ("http", ["--request-rate-range=200"]),
    "capped": ("stream", ["--request-rate-range=200", "--max-in-flight=2"]),
    "jobs": ("grpc", []),
}


@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_cancels_open_requests_and_fails_none(lab, subject, journal, mode):
    way, load = MODES[mode]
    model = ["-m", "floats", "--shape=X:4"] if load else ["--scenario", write(lab, "j.toml", JOBS)]
    gate = lab.gate()
    flags = [*model, *load, held_at(gate), "--duration=1h", NO_WARMUP, "--require=errors<=0"]
    process = launch(lab, subject, *flags, way=way)
    gate.await_arrivals()
    process.signal(signal.SIGINT)
    served, failed, cancelled = accounted(process.finish(INTERRUPTED).level)
    gate.open()
    launch(lab, subject, "-m", "floats", "--shape=X:4", "--request-count=1").finish()
    assert (served, failed, cancelled > 0) == (0, 0, True)
    assert process.result["interrupted"]
    assert process.result["rules"] == [{"text": "errors<=0", "misses": []}]
    assert troubles(process).startswith("Interrupted")
    assert "Interrupted" in process.output()


@pytest.mark.parametrize("warmup", ["--warmup=1h", "--warmup-request-count=1000000000"])
def test_ctrl_c_in_the_warm_up_says_so_and_writes_nothing(lab, warmup):
    server = start_emulator(lab)
    process = launch(lab, server, *ECHO, warmup, "--request-count=1")
    await_answers(process, server, 3)
    process.signal(signal.SIGINT)
    assert "Interrupted" in process.finish(INTERRUPTED).said()
    assert not (process.folder / RESULT).exists()


def test_ctrl_c_in_the_warm_up_keeps_its_failures_and_makes_up_no_figures(lab, triton):
    before = answered_by(triton)
    with failing(triton):
        process = launch(lab, triton, *SLEEPER, "--warmup=1h", "--duration=1s", "-f", "perf.csv")
        await_answers(process, triton, before + 3)
        process.signal(signal.SIGINT)
        process.finish(INTERRUPTED)
    assert accounted(process.level)[1] >= 2
    assert "requests failed" in troubles(process)
    assert "infer/sec" not in process.output()
    assert read_csv(process.folder / "perf.csv") == []


SEARCH = ["--search=rate", "--request-rate-range=50:100", "-l", 60_000, "--request-count=20"]


def test_a_search_repeats_a_level_that_a_fault_spoiled(lab, subject):
    samples = [{"INPUT": [-1 if 25 <= place < 30 else 1]} for place in range(200)]
    flags = ["-m", "affine", "--input-data", write(lab, "data.json", {"data": samples})]
    process = launch(lab, subject, *flags, *SEARCH, "--require=errors<=0").finish(MISSED)
    result = process.result
    assert (result["search"]["passed"], result["search"]["confirmed"]) == ({"rate": 100}, True)
    assert [(x["total_load"], x["errors"]) for x in result["levels"]] == [(50, {}), (100, {})]
    spoiled, confirming = result["repeats"]
    assert (spoiled["level"]["load"], confirming["fault"]) == ({"rate": 100}, None)
    assert "5 requests failed" in spoiled["fault"]
    assert "rate 100: a fault spoiled one try" in troubles(process)
    assert "a fault spoiled one try of rate 100" in process.output()


def test_a_search_whose_server_stays_broken_has_no_answer(lab, triton):
    before = answered_by(triton)
    flags = ["--search=rate", "--request-rate-range=50", "-l", 60_000, "--request-count=4"]
    process = launch(lab, triton, *SLEEPER, *flags)
    await_answers(process, triton, before + 4)
    with failing(triton):
        process.finish(INCOMPLETE)
    assert process.result["search"]["cut_short"]
    assert "before it had an answer" in process.result["verdict"]["answer"]

"""Ctrl-C ends the load without cancelling calls in the server, which can crash Triton."""

import signal

import pytest

from harness import models
from measuring import INTERRUPTED, NO_WARMUP, SLOW_MS, accounted, launch


@pytest.fixture
def server(lab):
    return lab.triton(models.sleeper(fixed_ms=SLOW_MS, max_batch_size=1))


def interrupt(lab, server, *flags, way="grpc"):
    process = launch(lab, server, "-m", "sleeper", "--duration=1h", NO_WARMUP, *flags, way=way)
    process.wait_for(lambda: server.successes("sleeper") > 10, "some replies")
    process.signal(signal.SIGINT)
    return process


@pytest.mark.parametrize("way", ["grpc", "stream", "http"])
def test_open_calls_get_their_replies_before_the_exit(lab, server, way):
    process = interrupt(lab, server, "--concurrency-range=40", way=way).finish(INTERRUPTED)
    # Triton may count the last one after it has replied.
    assert server.successes("sleeper") >= process.level["sent"] - 1
    _, failed, cancelled = accounted(process.level)
    assert (failed, cancelled > 1) == (0, True)


def test_requests_that_wait_for_their_turn_are_never_sent(lab, server):
    process = interrupt(lab, server, "--request-rate-range=1000", "--max-in-flight=2")
    served, failed, cancelled = accounted(process.finish(INTERRUPTED).level)
    assert (failed, cancelled > 2) == (0, True)
    assert server.successes("sleeper") <= served + 2


def test_the_results_come_first_and_the_wait_is_explained(lab, server):
    process = interrupt(lab, server, "--concurrency-range=800")
    process.wait_for(lambda: "last replies" in process.log(), "its reason for waiting")
    assert server.successes("sleeper") < process.level["sent"] - 1

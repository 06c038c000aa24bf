"""A disk that does not answer holds up no timer, probe or exit. A named pipe stands in for it."""

import os
import signal

from harness import models
from harness.admin import Admin
from harness.gateway import one_pool
from harness.messages import grpc_request
from harness.waiting import wait_until
from support import ROW, jam


def feed(pipe):
    """A descriptor that keeps the pipe's reader waiting, if it has one by now."""
    try:
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def test_a_reload_that_waits_for_the_disk_stops_nothing_else(lab):
    server = lab.triton(models.sleeper(max_batch_size=1, queue_timeout_us=200_000_000))
    gateway = lab.gateway(one_pool(server.address, window=1))
    stalled = lab.path("pipe")
    os.mkfifo(stalled)
    stalled.replace(gateway.config_file)
    lab.callback(os.close, wait_until(lambda: feed(gateway.config_file), "the reload to stall"))

    # Only the scheduler's clock can end this request, and only a probe can notice the server's end.
    gate, calls = jam(lab, gateway, server)
    hurried = grpc_request("sleeper", ROW, timeout=100_000)
    assert lab.rpc(gateway.address).infer(hurried).text == "Request timeout expired"
    gate.open()
    assert {call.code().name for call in calls} == {"OK"}
    server.kill()
    down = {server.address.grpc: "down"}
    wait_until(lambda: Admin(gateway).backend_states() == down, "the probe's verdict")
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0

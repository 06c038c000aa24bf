"""Servers fail under load, and no stateless request does."""

import os
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness import models
from harness.client import IN_BAND, TRANSPORTS
from harness.load import CheckedLoad
from harness.messages import floats
from harness.waiting import wait_until
from support import ROW, doubled_plus_one, row_sum, server_with

# Slow enough per row that the load needs every server.
MODEL = models.sleeper(row_ms=5, max_batch_size=4)


@contextmanager
def fault_under_load(lab, count=2):
    """Yields a victim that is executing a request, while checked load runs on all servers.

    The block must leave the victim failed or draining. That request and the load must succeed.
    """
    servers = lab.tritons(count, MODEL)
    gateway, gate = lab.front(*servers), lab.gate()
    client = lab.client(gateway.address, "grpc")
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        wait_until(lambda: all(s.successes("sleeper") > 30 for s in servers), "work everywhere")
        running = lab.background(client.infer, "sleeper", ROW, **gate.parameters)
        victim = server_with(gate.await_arrivals()[0], servers)

        def survive():
            gate.open()
            assert running.result().output == [10], running.result()
            load.advance()

        def rejoin():
            before = victim.successes("sleeper")
            wait_until(lambda: victim.successes("sleeper") > before + 10, "the victim to rejoin")

        others = [server for server in servers if server is not victim]
        yield SimpleNamespace(
            gateway=gateway,
            gate=gate,
            load=load,
            running=running,
            victim=victim,
            others=others,
            survive=survive,
            rejoin=rejoin,
        )
    assert load.failures == []


def test_sigkill_and_a_restart(lab):
    with fault_under_load(lab, count=3) as scene:
        scene.victim.kill()
        scene.survive()
        wait_until(lambda: not scene.gateway.is_up(scene.victim.address), "the loss to show")
        scene.victim.start()
        scene.rejoin()
        assert scene.gateway.is_up(scene.victim.address)


def test_a_rolling_restart_with_sigterm(lab):
    with fault_under_load(lab) as scene:
        for server in (scene.victim, *scene.others):
            server.signal(signal.SIGTERM)
            scene.survive()
            # Triton waits up to 30 s for HTTP connections to close, even idle ones, and then
            # has no time left to drain. So the gateway must let go of them.
            assert server.wait() == 0
            assert "Timeout 1: Found" not in server.log()
            server.start()
            wait_until(lambda s=server: s.successes("sleeper") > 10, "the server to rejoin")


def test_sigstop(lab, record_property):
    with fault_under_load(lab) as scene:
        scene.victim.signal(signal.SIGSTOP)
        scene.survive()
        wait_until(lambda: not scene.gateway.is_up(scene.victim.address), "the hang to show")
        assert scene.gateway.metric("tidegate_rescues_total") > 0
        # Leaving this block collects every reply while the victim is still stopped.
    slowest = max(scene.load.latencies)
    record_property("slowest_request_seconds", slowest)
    print(f"The slowest request took {slowest:.1f} s.")

    scene.victim.signal(signal.SIGCONT)
    with CheckedLoad(scene.gateway.address, "sleeper", row_sum) as load:
        wait_until(lambda: scene.gateway.is_up(scene.victim.address), "the server to be probed")
        scene.rejoin()
    assert load.failures == []


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_losing_only_the_python_stub(lab, number):
    # Triton stays ready, and fails each request after a second.
    with fault_under_load(lab) as scene:
        (stub,) = scene.victim.stubs()
        os.kill(stub, number)
        scene.survive()
        scene.load.advance(300)
        scene.victim.start()
        scene.rejoin()


def test_a_model_that_hangs_on_a_server_that_answers_probes(lab):
    with fault_under_load(lab) as scene:
        scene.gate.open_for(scene.others[0].pid)
        assert scene.running.result().output == [10]
        assert scene.gateway.metric("tidegate_rescues_total") > 0
        scene.load.advance()
        scene.survive()
        scene.rejoin()


def test_an_unload_and_a_load(lab):
    with fault_under_load(lab) as scene:
        scene.victim.unload("sleeper")
        scene.survive()
        scene.victim.load(MODEL)
        scene.rejoin()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_request_that_crashes_servers_kills_at_most_two_of_three(lab, transport):
    servers = lab.tritons(3, models.affine(delay_ms=5, max_batch_size=4, on_negative="kill_server"))
    gateway = lab.front(*servers)
    with CheckedLoad(gateway.address, "affine", doubled_plus_one) as load:
        load.advance()
        answer = lab.client(gateway.address, transport).infer("affine", floats([[-1, 0, 0, 0]]))
        load.advance()
    assert load.failures == []
    assert answer.code == (IN_BAND if transport == "stream" else "INTERNAL")
    assert "crash" in answer.text
    assert sum(server.running for server in servers) in (1, 2)

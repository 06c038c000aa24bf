"""A node starts its own Triton, restarts it, and takes it along when it ends."""

import os
import signal

import pytest

from harness import models
from harness.joined import (
    await_holders,
    await_serving,
    descendants,
    living,
    open_gateway,
    own_triton,
    start_node,
)
from harness.load import CheckedLoad
from harness.messages import grpc_request, step, texts
from harness.rpc import Stream
from harness.triton import STICKY_ERROR
from harness.waiting import wait_until
from support import ROW, flags, row_sum


def serving(lab, *flags):
    gateway, triton = open_gateway(lab), own_triton(lab, models.sleeper())
    node = start_node(lab, gateway, triton, *flags)
    await_holders(gateway, "sleeper", 1)
    return gateway, node, triton


def tritons_pid(lab, gateway):
    """Of the one that answers a request now."""
    gate = lab.gate()
    gate.open()
    answer = lab.client(gateway.address, "grpc").infer("sleeper", ROW, **gate.parameters)
    assert answer.output == [10], answer
    return gate.arrivals()[-1]


def await_end(pids):
    assert pids
    wait_until(lambda: not pids & living().keys(), f"the processes {pids} to end")


def test_a_killed_triton_is_restarted_a_bounded_number_of_times(lab):
    gateway, node, _ = serving(lab, "--restarts", "1")
    name, first = node.name, tritons_pid(lab, gateway)
    os.kill(first, signal.SIGKILL)
    second = tritons_pid(lab, gateway)
    assert second != first
    assert node.name == name

    family = descendants(node.pid)
    os.kill(second, signal.SIGKILL)
    assert node.wait() == 1
    assert "has been restarted 1 times" in node.log()
    await_end(family)


def test_a_sick_triton_is_restarted_though_it_is_the_only_one(lab):
    gateway, node, triton = serving(lab)
    first, client = tritons_pid(lab, gateway), lab.client(gateway.address, "grpc", timeout=1)
    assert STICKY_ERROR in client.infer("sleeper", ROW, poison=True).text

    def is_restarted():
        return client.infer("sleeper", ROW).code != "OK" and "has a broken GPU" in node.log()

    wait_until(is_restarted, "the node to hear of it", 20)
    triton.heal()
    await_end({first})
    await_serving(gateway, node)
    assert tritons_pid(lab, gateway) != first
    assert node.log().count("so it is restarted") == 1


@pytest.mark.parametrize("how", ["hung-model", "frozen"])
def test_a_stuck_triton_is_restarted(lab, how):
    gateway, node, _ = serving(lab, "--stuck-after", "1s")
    first, gate = tritons_pid(lab, gateway), lab.gate()
    if how == "frozen":
        os.kill(first, signal.SIGSTOP)
    call = lab.rpc(gateway.address).submit(grpc_request("sleeper", ROW, **gate.parameters))
    node.wait_for(lambda: "answers nothing (--stuck-after)" in node.log(), "the restart")
    gate.open()
    await_end({first})
    assert call.code().name == "OK", call.details()
    assert tritons_pid(lab, gateway) != first


def test_a_later_step_of_a_streamed_sequence_that_hangs_counts_as_stuck(lab):
    gateway, gate = open_gateway(lab), lab.gate()
    node = start_node(lab, gateway, own_triton(lab, models.accumulator()), "--stuck-after", "1s")
    await_holders(gateway, "accumulator", 1)
    stream = Stream(lab.rpc(gateway.address))
    for n, held in enumerate([{}, {}, {}, gate.parameters]):
        stream.send(grpc_request("accumulator", step(1), sequence_id=1, **flags(n, 9), **held))
    gate.await_arrivals()
    wait_until(lambda: "answers nothing (--stuck-after)" in node.log(), "the restart", 20)


def test_a_hung_model_counts_as_stuck_though_its_callers_give_up(lab):
    gateway, gate = open_gateway(lab), lab.gate()
    node = start_node(lab, gateway, own_triton(lab, models.words()), "--stuck-after", "2s")
    await_holders(gateway, "words", 1)
    rpc = lab.rpc(gateway.address)

    def is_restarted():
        stream = Stream(rpc, timeout=0.5)
        stream.send(grpc_request("words", texts("WAIT"), **gate.parameters))
        stream.finish()
        return gate.arrivals() and "so it is restarted" in node.log()

    wait_until(is_restarted, "the restart", 20)


def test_a_sequence_finishes_when_the_whole_job_gets_sigterm(lab):
    gateway = open_gateway(lab)
    node = start_node(lab, gateway, own_triton(lab, models.accumulator()))
    await_holders(gateway, "accumulator", 1)
    client = lab.client(gateway.address, "grpc", timeout=10)
    assert client.infer("accumulator", step(1), sequence_id=1, **flags(0, 2)).output == [1]
    for pid in [node.pid, *descendants(node.pid)]:
        os.kill(pid, signal.SIGTERM)
    await_serving(gateway)
    last = client.infer("accumulator", step(1), sequence_id=1, **flags(1, 2))
    assert last.output == [32], last
    assert node.wait(20) == 0


def test_a_command_that_keeps_failing_is_given_up(lab):
    triton = own_triton(lab)
    triton.program = ["sh", "-c", "echo started; exit 7", "sh"]
    node = start_node(lab, open_gateway(lab), triton, "--restarts", "2")
    assert node.wait() == 1
    assert node.output().count("started") == 3
    assert "exit status: 7" in node.log().splitlines()[-1]


def test_under_load_nodes_join_and_go_in_every_way_and_no_request_fails(lab):
    gateway, stays, _ = serving(lab)
    with CheckedLoad(gateway.address, "sleeper", row_sum, clients=6) as load:
        nodes = [start_node(lab, gateway, own_triton(lab, models.sleeper())) for _ in range(4)]
        await_holders(gateway, "sleeper", 5)
        assert len({node.name.partition(":")[2] for node in [stays, *nodes]}) == 5
        terminated, cancelled, killed, stopped = nodes
        families = set().union(*(descendants(node.pid) for node in nodes))

        def await_work(node):
            name, labels = "nv_inference_request_success", {"backend": node.name}
            wait_until(lambda: load.failures or gateway.metric(name, **labels), "work on the node")
            load.advance()

        await_work(terminated)
        terminated.signal(signal.SIGTERM)
        assert terminated.wait() == 0
        await_work(cancelled)
        # As Slurm does it.
        for pid in [*descendants(cancelled.pid), cancelled.pid]:
            os.kill(pid, signal.SIGTERM)
        assert cancelled.wait() == 0
        await_work(killed)
        killed.signal(signal.SIGKILL)
        await_work(stopped)
        stopped.signal(signal.SIGSTOP)
        await_serving(gateway, stays)
        load.advance()
        stopped.signal(signal.SIGCONT)
        await_serving(gateway, stays, stopped)
        stopped.signal(signal.SIGINT)
        assert stopped.wait() == 0
        load.advance()
    assert load.failures == []
    await_end(families)

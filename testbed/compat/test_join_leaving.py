"""A node leaves in good time, finishes its work, and exits with 0."""

import itertools
import signal
import socket
import time

import pytest

from harness import files, models
from harness.admin import Admin
from harness.joined import await_holders, await_serving, open_gateway, start_node
from harness.load import CheckedLoad
from harness.messages import grpc_request, step
from harness.rpc import Stream
from harness.waiting import wait_until
from support import ROW, flags, row_sum

NUMBERS = itertools.count(1)


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(models.sleeper(), models.accumulator())


def serving(lab, server, *words, env=None):
    gateway = open_gateway(lab)
    node = start_node(lab, gateway, server, *words, env=env)
    await_holders(gateway, "sleeper", 1)
    return gateway, node


def terminate(gateway, node):
    node.signal(signal.SIGTERM)
    wait_until(lambda: Admin(gateway).backend_states()[node.name] == "draining", "the drain")


def tool(lab, name, output):
    """A folder for `PATH`, with a program that prints `output`."""
    folder = lab.path("bin")
    folder.mkdir()
    files.replace(folder / name, f"#!/bin/sh\necho '{output}'\n").chmod(0o755)
    return str(folder)


def test_sigterm_lets_a_request_and_an_open_sequence_finish(server, lab, transport):
    gateway, node = serving(lab, server)
    client, sequence, gate = lab.client(gateway.address, transport), next(NUMBERS), lab.gate()

    def take_step(n):
        return client.infer("accumulator", step(1), sequence_id=sequence, **flags(n, 3)).output

    assert take_step(0) == [1]
    held = lab.background(
        lab.client(gateway.address, transport).infer, "sleeper", ROW, **gate.parameters
    )
    gate.await_arrivals()
    terminate(gateway, node)
    gate.open()
    assert held.result().output == [10]
    assert [take_step(1), take_step(2)] == [[32], [993]]
    assert node.wait(20) == 0
    assert "cut off" not in node.log()
    assert server.running, "it is somebody else's"


def test_work_that_outlasts_the_drain_time_goes_to_another_node(server, lab):
    gateway, node = serving(lab, server, "--drain-time", "200ms")
    gate = lab.gate()
    call = lab.rpc(gateway.address).submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()
    start_node(lab, gateway, server)
    await_holders(gateway, "sleeper", 2)
    node.signal(signal.SIGTERM)
    wait_until(lambda: "work was cut off (--drain-time)" in node.log(), "the drain to end")
    gate.open()
    assert call.code().name == "OK"
    assert node.wait() == 0


def test_under_load_nodes_leave_ahead_of_each_kind_of_end(server, lab):
    gateway, stays = serving(lab, server)
    with CheckedLoad(gateway.address, "sleeper", row_sum, clients=3) as load:
        now = int(time.time())
        end, job = now + 8, "ClusterId = 12\nProcId = 3\n"
        limited = f"{job}JobCurrentStartDate = {now - 100}\nAllowedExecuteDuration = 108\n"
        ads = [files.replace(lab.path("ad"), x) for x in (limited, job, f"GLIDEIN_ToDie = {end}")]
        ways = [
            (["--until", str(end)], {}),
            (["--until", "1h"], {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(end)}),
            ([], {"SLURM_JOB_ID": "7", "PATH": tool(lab, "squeue", end)}),
            ([], {"_CONDOR_JOB_AD": str(ads[0])}),
            ([], {"_CONDOR_JOB_AD": str(ads[1]), "_CONDOR_MACHINE_AD": str(ads[2])}),
        ]
        nodes = [start_node(lab, gateway, server, *words, env=env) for words, env in ways]
        assert [node.wait() for node in nodes] == [0] * len(ways)
        assert time.time() < end
        assert all("its time is nearly up" in node.log() for node in nodes)
        await_serving(gateway, stays)
        load.advance()
    assert load.failures == []


def test_only_a_node_without_work_is_idle(server, lab):
    gateway, node = serving(lab, server, "--idle", "2s")
    gate, client = lab.gate(), lab.client(gateway.address, "grpc")
    held = lab.background(client.infer, "sleeper", ROW, **gate.parameters)
    gate.await_arrivals()
    # One that starts later and has nothing to do shows that the time has passed.
    assert start_node(lab, open_gateway(lab), server, "--idle", "2s").wait() == 0
    assert "the node leaves" not in node.log()
    gate.open()
    assert held.result().output == [10]
    assert node.wait() == 0
    assert "it has had no work" in node.log()


def test_a_clients_open_stream_does_not_keep_an_idle_node(server, lab):
    gateway, node = serving(lab, server, "--idle", "2s")
    stream, sequence = Stream(lab.rpc(gateway.address)), next(NUMBERS)
    stream.send(grpc_request("sleeper", ROW))
    for n in range(2):
        stream.send(grpc_request("accumulator", step(1), sequence_id=sequence, **flags(n, 2)))
    assert [stream.receive().error_message for _ in range(3)] == [""] * 3
    assert node.wait(20) == 0
    assert "cut off" not in node.log()


def test_status_shows_the_host_gpu_job_and_time_left(server, lab):
    env = {"SLURM_JOB_ID": "4711", "SLURM_JOB_END_TIME": str(int(time.time()) + 7200)}
    env["PATH"] = tool(lab, "nvidia-smi", "NVIDIA A100\nNVIDIA A100")
    gateway, node = serving(lab, server, env=env)
    admin = Admin(gateway)
    (row,) = (row["node"] for row in admin.status()["backends"] if row["name"] == node.name)
    assert 7000 < row.pop("seconds_left") <= 7200
    host = socket.gethostname()
    assert row == {"host": host, "gpu": "NVIDIA A100", "batch_system": "slurm", "job": "4711"}
    (line,) = (x for x in admin.output("status").splitlines() if "NVIDIA A100" in x)
    assert all(words in line for words in (node.name, "slurm 4711", " 1:5")), line

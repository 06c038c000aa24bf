"""A node serves from a network namespace that takes no inbound connection."""

import signal
import socket
import subprocess
import sys

from harness import models
from harness.address import split
from harness.joined import await_holders, joinable, open_gateway, own_triton, start_node
from harness.load import CheckedLoad
from harness.network import Network
from harness.process import Process
from harness.programs import program
from harness.waiting import wait_until

PORT = 8001
LISTENER = f"import socket, time; s = socket.create_server(('', {PORT})); time.sleep(300)"


def accepts(host):
    try:
        socket.create_connection((host.ip, PORT), timeout=1).close()
    except OSError:
        return False
    return True


def wall_in(host, port):
    """It can send only to this port, so it cannot answer anybody's handshake."""
    for rule in (f"pref 10 ipproto tcp dport {port} lookup main", "pref 20 prohibit"):
        command = [*host.namespace.entrance, program("ip"), "rule", "add", *rule.split()]
        subprocess.run(command, check=True)


def test_a_node_that_cannot_be_dialled_serves_and_leaves_under_load(lab):
    network = lab.enter_context(Network(lab.path("network")))
    host, gateway = network.host(), open_gateway(lab, joinable(f"{network.ip}:0"))
    inside = host.namespace.entrance
    lab.enter_context(Process(lab.path("listener"), [*inside, sys.executable, "-c", LISTENER]))
    wait_until(lambda: accepts(host), "the host to be reachable")
    wall_in(host, split(gateway.join_address)[1])
    assert not accepts(host)

    walled = start_node(lab, gateway, own_triton(lab, models.sleeper()), prefix=inside)
    await_holders(gateway, "sleeper", 1)
    with CheckedLoad(gateway.address, "sleeper", lambda row: [sum(row)], clients=6) as load:
        load.advance()
        start_node(lab, gateway, own_triton(lab, models.sleeper()))
        await_holders(gateway, "sleeper", 2)
        walled.signal(signal.SIGTERM)
        assert walled.wait() == 0
        load.advance()
    assert load.failures == []

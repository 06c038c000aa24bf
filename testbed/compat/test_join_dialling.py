"""How a node finds its gateway, and finds it again."""

import base64
import contextlib
import select
import socket
import socketserver
import threading
from dataclasses import asdict

import pytest

from harness import models
from harness.address import HOST, free_address, split
from harness.admin import Admin
from harness.joined import await_holders, await_serving, joinable, open_gateway, start_node
from harness.messages import grpc_request
from harness.pki import SERVER_NAME
from harness.relay import Relay
from harness.waiting import wait_until
from support import ROW, queue_length
from tenancy import tls_table


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(models.sleeper())


def start_proxy(lab, target):
    """It answers every CONNECT with a tunnel to `target`. Gives its address and their heads."""
    heads = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError), socket.create_connection(split(target)) as far:
                other = {self.request: far, far: self.request}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[end].sendall(data)

    proxy = lab.enter_context(socketserver.ThreadingTCPServer((HOST, 0), Tunnel))
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
    lab.callback(proxy.shutdown)
    return f"{HOST}:{proxy.server_address[1]}", heads


def test_a_node_joins_through_a_proxy_unless_told_not_to(server, authority, lab):
    config = joinable()
    config["join"]["tls"] = tls_table(authority.issue("/CN=gateway"))
    gateway = open_gateway(lab, config)
    proxy, heads = start_proxy(lab, gateway.join_address)
    trust = ["--ca", authority.certificate]
    env = {"HTTPS_PROXY": f"http://ann:sesame@{proxy}", "NO_PROXY": HOST, "no_proxy": None}
    # Only the proxy knows where this name leads.
    far = start_node(lab, f"{SERVER_NAME}:8004", server, *trust, tls=True, env=env)
    await_holders(gateway, "sleeper", 1)
    assert lab.client(gateway.address, "grpc").infer("sleeper", ROW).output == [10]
    await_serving(gateway, far, start_node(lab, gateway, server, *trust, tls=True, env=env))
    (head,) = heads
    assert head.startswith(f"CONNECT {SERVER_NAME}:8004 ")
    assert base64.b64encode(b"ann:sesame").decode() in head
    assert "sesame" not in far.log()


def test_requests_wait_for_the_node_after_the_gateway_restarts(server, lab):
    config = {**joinable(free_address().grpc), "endpoints": {"main": asdict(free_address())}}
    gateway, port = open_gateway(lab, config), split(free_address().grpc)[1]
    with Relay(gateway.join_address, port=port) as path:
        node = start_node(lab, path.address, server)
        await_holders(gateway, "sleeper", 1)
        name = node.name
        gateway.await_stored("sleeper")
        gateway.kill()
    gateway.start()
    gateway.await_ready()
    rpc = lab.rpc(gateway.address)
    calls = [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(3)]
    wait_until(lambda: queue_length(gateway) == 3, "the requests to wait")
    lab.enter_context(Relay(gateway.join_address, port=port))
    assert [call.code().name for call in calls] == ["OK"] * 3
    assert node.name == name


def test_a_node_waits_for_a_gateway_that_is_not_there_yet(server, lab):
    address = free_address().grpc
    node = start_node(lab, address, server)
    node.wait_for(lambda: "the node keeps trying" in node.log(), "a failed try")
    await_serving(open_gateway(lab, joinable(address)), node)


def test_two_addresses_of_one_gateway_make_one_steady_server(server, lab):
    gateway = open_gateway(lab)
    paths = [lab.enter_context(Relay(gateway.join_address)) for _ in range(2)]
    node = start_node(lab, paths[0].address, server, "--gateway", paths[1].address)
    node.wait_for(lambda: "at another address" in node.log(), "the second address to be spare")
    await_holders(gateway, "sleeper", 1)
    joins, spare = node.log().count("the node has joined"), min(paths, key=lambda x: x.received)
    heard = spare.received
    wait_until(lambda: spare.received > heard, "another try")
    assert lab.client(gateway.address, "grpc").infer("sleeper", ROW).output == [10]
    assert node.log().count("the node has joined") == joins
    assert [row["name"] for row in Admin(gateway).status()["backends"]] == [node.name]

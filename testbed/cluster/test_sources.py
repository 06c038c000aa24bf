"""Pools whose servers come from a file or from a name's addresses."""

import json

import pytest

from changing import await_servers, echo_load, start_emulator
from harness import files, metrics, models
from harness.address import Address
from harness.admin import OPERATOR, WITH_ADMIN_TOKEN, Admin
from harness.components import binary
from harness.credentials import NOBODY
from harness.gateway import one_pool, to_toml
from harness.messages import first_output, floats, grpc_request, step
from harness.network import Network
from harness.process import Process
from harness.rpc import outcome
from harness.waiting import wait_until
from harness.web import answers, fetch

NAME = "t4.example.org"


class Listed:
    """A gateway whose one pool is a file."""

    def __init__(self, lab, *servers):
        self.file = lab.path("servers.txt")
        self.write(*servers)
        self.gateway = lab.gateway({"pools": {"main": {"file": self.file}}}, env=WITH_ADMIN_TOKEN)
        self.admin = Admin(self.gateway)

    def write(self, *servers):
        files.replace(self.file, "# Servers\n\n" + "".join(f"{x.address.grpc}\n" for x in servers))

    def await_servers(self, *servers):
        await_servers(self.admin.backend_states, *(server.address.grpc for server in servers))

    def await_states(self, states):
        wait_until(lambda: self.admin.backend_states() == states, f"the states {states}")

    def is_failing(self):
        return self.gateway.metric("tidegate_discovery_failing", pool="main") == 1


def test_a_files_servers_come_and_go_under_load(lab):
    first, second, third = (start_emulator(lab) for _ in range(3))
    pool = Listed(lab, first)
    with echo_load(lab, pool.gateway.address) as load:
        pool.write(first, second)
        pool.await_servers(first, second)
        # All are replaced at once, so the old must stay until the new one has told its models.
        pool.write(third)
        pool.await_servers(third)
        first.kill()
        second.kill()
        load.advance()
    assert pool.gateway.metric("tidegate_retries_total") == 0


def test_a_line_may_name_all_three_addresses(lab):
    first, second = start_emulator(lab), start_emulator(lab)
    pool = Listed(lab, first)
    files.replace(
        pool.file, f"{second.address.grpc} {first.address.http} {first.address.metrics}\n"
    )
    pool.await_servers(second)
    assert lab.client(pool.gateway.address, "http").infer("echo", floats([[1]])).code == "OK"
    assert metrics.total(first.address.metrics, "nv_inference_request_success") == 1


@pytest.mark.parametrize(
    "contents",
    [None, b"no port here\n", b"\xff\xfe\xfd"],
    ids=["missing", "text", "binary"],
)
def test_a_broken_file_keeps_the_last_set(lab, contents):
    server = start_emulator(lab)
    pool = Listed(lab, server)
    if contents is None:
        pool.file.unlink()
    else:
        files.replace(pool.file, contents)
    wait_until(pool.is_failing, "the lookup to fail")
    assert pool.file.name in " ".join(pool.admin.status()["warnings"])
    assert pool.admin.backend_states() == {server.address.grpc: "up"}
    assert lab.client(pool.gateway.address, "grpc").infer("echo", floats([[1]])).code == "OK"

    pool.write()
    pool.await_servers()
    assert not pool.is_failing()


def test_a_server_that_leaves_finishes_its_requests_and_sequences(lab):
    old, new = lab.tritons(2, models.sleeper(), models.accumulator())
    pool = Listed(lab, old)
    client, gate = lab.client(pool.gateway.address, "grpc"), lab.gate()
    assert client.infer("accumulator", step(1), sequence_id=7, sequence_start=True).code == "OK"
    request = grpc_request("sleeper", floats([[1, 2, 3, 4]]), **gate.parameters)
    held = lab.rpc(pool.gateway.address).submit(request)
    gate.await_arrivals()

    pool.write(new)
    leaving = {old.address.grpc: "draining", new.address.grpc: "up"}
    pool.await_states(leaving)
    assert client.infer("sleeper", floats([[1, 1, 1, 1]])).output == [4]
    assert new.successes("sleeper") == 1

    gate.open()
    assert first_output(outcome(held).reply) == [10]
    assert pool.admin.backend_states() == leaving
    assert client.infer("accumulator", step(2), sequence_id=7, sequence_end=True).code == "OK"
    pool.await_servers(new)
    assert old.successes("accumulator") == 2


def test_a_drain_outlasts_an_absence_in_which_the_server_still_has_work(lab):
    old, new = lab.tritons(2, models.accumulator())
    pool, name = Listed(lab, old), old.address.grpc
    client = lab.client(pool.gateway.address, "grpc")
    assert client.infer("accumulator", step(1), sequence_id=7, sequence_start=True).code == "OK"
    pool.admin.output("backend", "drain", name)

    # The old server is `draining` throughout, so the new one shows that the file has been read.
    pool.write(new)
    pool.await_states({name: "draining", new.address.grpc: "up"})
    pool.write(old)
    pool.await_states({name: "draining"})
    assert client.infer("accumulator", step(2), sequence_id=7, sequence_end=True).code == "OK"
    pool.await_states({name: "drained"})


def test_a_drain_outlasts_a_restart_but_ends_when_the_server_has_left(lab):
    server = start_emulator(lab)
    pool, name = Listed(lab, server), server.address.grpc
    pool.admin.output("backend", "drain", name)
    server.kill()
    wait_until(lambda: not pool.gateway.is_up(server.address), "the server to be lost")
    server.start()
    wait_until(lambda: pool.gateway.is_up(server.address), "the server to be back")
    assert pool.admin.backend_states() == {name: "drained"}

    # The next server at this address may be another one.
    pool.write()
    state = pool.gateway.folder / "tidegate.state.json"
    wait_until(lambda: not json.loads(state.read_text()).get("drained"), "the drain to end")
    pool.write(server)
    pool.await_servers(server)
    assert lab.client(pool.gateway.address, "grpc").infer("echo", floats([[1]])).code == "OK"


def test_a_reload_adds_discovery_under_load(lab):
    fixed, found = start_emulator(lab), start_emulator(lab)
    gateway, file = lab.gateway(one_pool(fixed.address)), lab.path("servers.txt")
    states = Admin(gateway, NOBODY).backend_states
    files.replace(file, f"{fixed.address.grpc}\n{found.address.grpc}\n")
    with echo_load(lab, gateway.address) as load:
        gateway.configure({"pools": {"main": {"file": file}}})
        await_servers(states, fixed.address.grpc, found.address.grpc)
        files.replace(file, f"{found.address.grpc}\n")
        await_servers(states, found.address.grpc)
        fixed.kill()
        load.advance()
    assert gateway.metric("tidegate_retries_total") == 0


def test_a_names_addresses_are_followed_and_kept_when_it_fails(lab):
    network = lab.enter_context(Network(lab.path("network")))
    first, second, home = network.host(), network.host(), network.host()
    ports = {"http": 8000, "grpc": 8001, "metrics": 8002}

    def start(host, *words):
        flags = [f"--{name}={host.ip}:{port}" for name, port in ports.items()]
        command = host.command(binary(words[0]), *words[1:], *flags)
        process = lab.enter_context(Process(lab.path(words[0]), command, WITH_ADMIN_TOKEN))
        process.wait_for(lambda: answers(f"{host.ip}:8000", "/v2/health/ready"), "readiness")
        return process

    def resolve_to(*hosts):
        home.hosts.write_text("".join(f"{host.ip} {NAME}\n" for host in hosts))

    def status():
        return fetch(f"{home.ip}:8003", "GET", "/v1/status", credentials=OPERATOR).json()

    def await_only(*hosts):
        def states():
            return {entry["name"]: entry["state"] for entry in status()["backends"]}

        await_servers(states, *(f"{host.ip}:8001" for host in hosts))

    old, _ = (start(host, "tidegate-emulator", "--model=echo") for host in (first, second))
    resolve_to(first)
    pools = {"main": {"dns": f"{NAME}:8001", "refresh": "200ms"}}
    config = files.replace(lab.path("tidegate.toml"), to_toml({"pools": pools}))
    start(home, "tidegate", "serve", f"--config={config}", f"--admin={home.ip}:8003")

    with echo_load(lab, Address(*(f"{home.ip}:{port}" for port in ports.values()))) as load:
        resolve_to(first, second)
        await_only(first, second)

        resolve_to()
        wait_until(lambda: NAME in " ".join(status()["warnings"]), "a warning")
        load.advance()
        await_only(first, second)

        resolve_to(second)
        await_only(second)
        old.kill()
        load.advance()
        assert status()["warnings"] == []

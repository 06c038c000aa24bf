"""Mistakes in the configuration, and backends that are not what or where they should be."""

import socket
import subprocess

import pytest

from harness import models
from harness.address import HOST, free_address, split
from harness.components import binary
from harness.gateway import one_pool
from harness.messages import floats
from harness.triton import Triton
from harness.waiting import wait_until


def config_lines(backend, http=f"{HOST}:0"):
    return [
        "[endpoints.main]",
        f'http = "{http}"',
        f'grpc = "{HOST}:0"',
        f'metrics = "{HOST}:0"',
        "[pools.main]",
        f'backends = ["{backend}"]',
    ]


def run(folder, command, lines):
    (folder / "site.toml").write_text("\n".join(lines))
    arguments = [binary("tidegate"), command, "--config", "site.toml"]
    if command == "serve":
        arguments += ["--admin", f"{HOST}:0"]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=60)


def assert_serves(lab, gateway):
    for protocol in ("grpc", "http"):
        assert lab.client(gateway.address, protocol).infer("affine", floats([[1]]), "1").output == [
            3
        ]


def test_check_accepts_a_good_file(tmp_path):
    result = run(tmp_path, "check", config_lines(free_address().grpc))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["check", "serve"])
@pytest.mark.parametrize(
    ("number", "line", "hint"),
    [
        pytest.param(6, "bakends = []", "backends", id="unknown-key"),
        pytest.param(5, "[pool.main]", "pools", id="unknown-table"),
        pytest.param(6, f'backends = ["{HOST}:grpc"]', "port", id="port-not-a-number"),
        pytest.param(6, f'backends = ["{HOST}:99999"]', "port", id="port-out-of-range"),
        pytest.param(3, f'grpc = "{HOST}:eight"', "port", id="listen-address"),
        pytest.param(4, f'metrics = "{HOST}:0', "string", id="syntax"),
    ],
)
def test_a_mistake_is_reported_with_file_line_and_fix(tmp_path, command, number, line, hint):
    lines = config_lines(free_address().grpc)
    lines[number - 1] = line
    result = run(tmp_path, command, lines)
    assert result.returncode == 1
    assert f"site.toml:{number}" in result.stderr
    assert hint in result.stderr.lower()
    assert "listening" not in result.stdout


def test_a_taken_port_stops_start_up(tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        address = f"{HOST}:{taken.getsockname()[1]}"
        result = run(tmp_path, "serve", config_lines(free_address().grpc, http=address))
    assert result.returncode == 1
    assert "site.toml:2" in result.stderr
    assert address in result.stderr
    assert "in use" in result.stderr


def test_a_byte_order_mark_and_crlf_just_work(site, lab):
    text = "\r\n".join(config_lines(site.first.address.grpc)) + "\r\n"
    assert_serves(lab, lab.gateway(text.encode("utf-8-sig")))


@pytest.mark.parametrize("form", ["grpc://127.0.0.1:{}", "http://127.0.0.1:{}", "localhost:{}"])
def test_ways_to_write_a_backend(site, lab, form):
    backend = form.format(split(site.first.address.grpc)[1])
    assert_serves(lab, lab.gateway(flags=["--backend", backend]))


def test_an_ipv6_backend(lab):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    server = lab.triton(models.affine(), flags=["--grpc-address=[::1]", "--http-address=ipv6:::1"])
    assert_serves(lab, lab.gateway(flags=["--backend", f"[::1]:{split(server.address.grpc)[1]}"]))


def test_the_table_form_names_each_port(site, lab):
    # HTTP at another server than gRPC shows that the port was not derived.
    grpc, http = site.first.address, site.second.address
    backend = {"grpc": grpc.grpc, "http": http.http, "metrics": grpc.metrics}
    gateway = lab.gateway({"pools": {"main": {"backends": [backend]}}})
    before = site.second.successes("affine")
    assert_serves(lab, gateway)
    wait_until(lambda: site.second.successes("affine") == before + 1, "the HTTP request's count")


def test_tritons_http_port_as_a_backend_is_recognised(site, lab):
    address = site.first.address
    backend = {"grpc": address.http, "http": address.http, "metrics": address.metrics}
    gateway = lab.gateway({"pools": {"main": {"backends": [backend]}}}, ready=False)
    gateway.wait_for(lambda: "HTTP port" in gateway.log(), "the warning")
    assert address.http in gateway.log()
    assert not gateway.is_ready()


def test_a_backend_that_is_down_joins_when_it_comes_up(lab):
    server = Triton(lab.path("late"), [models.affine()])
    gateway = lab.gateway(one_pool(server.address), ready=False)

    def warned():
        return any(
            "WARN" in line and server.address.grpc in line for line in gateway.log().splitlines()
        )

    gateway.wait_for(warned, "a warning about the backend")
    rpc = lab.rpc(gateway.address)
    assert rpc.call("ServerLive").reply.live
    assert not rpc.call("ServerReady").reply.ready
    assert not gateway.is_ready()

    lab.enter_context(server)
    gateway.await_ready()
    assert_serves(lab, gateway)

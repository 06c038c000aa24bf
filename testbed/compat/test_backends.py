"""Servers that want a header, hide their HTTP port, or are old."""

import re

import pytest

from harness import models
from harness.address import free_address, split
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.gateway import check, one_pool
from harness.messages import grpc_request, json_request, texts
from harness.relay import Relay
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW

SECRET = "pool-4e9b07c1d8a35f62"
HEADER = "triton-grpc-protocol-key"
GROUPS = "health,metadata,inference,model-config,model-repository,statistics,trace,logging"


@pytest.fixture(scope="module")
def restricted(module_lab):
    flags = [
        f"--grpc-restricted-protocol={GROUPS}:key={SECRET}",
        f"--http-restricted-api={GROUPS}:{HEADER}={SECRET}",
    ]
    server = module_lab.triton(models.affine(), models.words(), flags=flags)
    assert "restricted" in module_lab.rpc(server.address).call("ServerLive").text
    assert fetch(server.address.http, "GET", "/v2/health/live").status == 403
    return server


def test_a_pools_headers_go_with_every_call_and_show_nowhere(lab, restricted):
    trace, control = lab.path("trace"), {"models": True, "settings": True}
    pool = one_pool(restricted.address, headers={HEADER: SECRET})
    config = {**pool, "control": control, "trace": {"file": trace}}
    gateway = lab.gateway(config, ["--log-level=debug"])
    rpc, http, admin = lab.rpc(gateway.address), gateway.address.http, Admin(gateway)

    for transport in TRANSPORTS:
        assert lab.client(gateway.address, transport).infer("affine", ROW).output == [3, 5, 7, 9]
    assert len(rpc.stream([grpc_request("words", texts("two words"))]).reply) == 2
    events = fetch(http, "POST", "/v2/models/words/generate_stream", b'{"text_input": "a b"}')
    assert events.body.count(b"text_output") == 2

    def counted():
        return rpc.call("ModelStatistics", name="affine").reply.model_stats[0].inference_count

    wait_until(lambda: counted() >= 3, "the server's statistics")
    assert rpc.call("LogSettings").code == "OK"
    assert rpc.call("RepositoryModelLoad", model_name="affine").code == "OK"
    assert fetch(http, "GET", "/v2/trace/setting").status == 200
    assert fetch(http, "POST", "/v2/repository/models/affine/load").status == 200
    path = "/v2/models/affine/config"
    real = fetch(restricted.address.http, "GET", path, headers={HEADER: SECRET})
    assert fetch(http, "GET", path).body == real.body
    assert admin.status()["warnings"] == []

    shown = [admin.output("status", "--json"), check(gateway.config_file).stdout, gateway.log()]
    shown += [fetch(gateway.admin_address, "GET", "/metrics").body.decode(), trace.read_text()]
    assert [text for text in shown if SECRET in text] == []


def test_a_pools_header_replaces_the_callers(lab, restricted):
    gateway = lab.gateway(one_pool(restricted.address, headers={HEADER: SECRET}))
    rpc, own = lab.rpc(gateway.address), {HEADER: "the-callers"}
    rpc.headers += tuple(own.items())
    assert rpc.infer(grpc_request("affine", ROW)).code == "OK"
    path = "/v2/models/affine/infer"
    assert fetch(gateway.address.http, "POST", path, json_request(ROW), own).status == 200


def test_a_wrong_header_is_logged_and_a_reload_mends_it(lab, restricted):
    gateway = lab.gateway(one_pool(restricted.address, headers={HEADER: "stale-71c"}), ready=False)
    gateway.wait_for(lambda: re.search("WARN.*restricted", gateway.log()), "Triton's refusal")
    gateway.configure(one_pool(restricted.address, headers={HEADER: SECRET}))
    gateway.await_ready()
    for transport in TRANSPORTS:
        assert lab.client(gateway.address, transport).infer("affine", ROW).code == "OK"
    assert not re.search(f"stale-71c|{SECRET}", gateway.log())


def pool_of(server, **ports):
    return {"pools": {"main": {"backends": [{**vars(server.address), **ports}]}}}


def test_an_http_port_that_cannot_be_reached_is_warned_of(site, lab):
    closed, name = free_address().http, site.first.address.grpc
    gateway = lab.gateway(pool_of(site.first, http=closed))
    admin = Admin(gateway)
    assert admin.await_warning("backend", name, "HTTP port") in admin.output("status")

    def is_logged():
        lines = gateway.log().splitlines()
        return any(all(word in line for word in ("WARN", name, "HTTP port")) for line in lines)

    gateway.wait_for(is_logged, "the logged warning")
    assert lab.client(gateway.address, "grpc").infer("affine", ROW).code == "OK"

    lab.enter_context(Relay(site.first.address.http, port=split(closed)[1]))
    admin.await_no_warning()
    assert lab.client(gateway.address, "http").infer("affine", ROW).code == "OK"


@pytest.mark.parametrize("old", ["2.41.0", "2.9.10"])
def test_an_old_triton_is_warned_of_until_it_is_upgraded(lab, old):
    server, version = lab.triton(models.affine()), old
    real = fetch(server.address.http, "GET", "/v2").json()["version"]

    def disguise(data):
        # The versions are equally long, so the messages stay whole.
        return data.replace(real.encode(), version.encode())

    ports = {
        port: lab.enter_context(Relay(getattr(server.address, port), edit=disguise)).address
        for port in ("grpc", "http")
    }
    gateway = lab.gateway(pool_of(server, **ports))
    admin = Admin(gateway)
    admin.await_warning("backend", ports["grpc"], old)
    assert lab.client(gateway.address, "grpc").infer("affine", ROW).code == "OK"

    server.kill()
    wait_until(lambda: admin.backend_states() != {ports["grpc"]: "up"}, "the server to be lost")
    version = "2.42.0"
    server.start()
    wait_until(lambda: admin.backend_states() == {ports["grpc"]: "up"}, "the server to be back")
    assert lab.client(gateway.address, "grpc").infer("affine", ROW).code == "OK"
    admin.await_no_warning()

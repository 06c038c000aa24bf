"""The index describes a server's repository, which may differ from what it serves, or be slow."""

import json
import shutil
import time

import pytest

from harness import models
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.load import CheckedLoad
from harness.storage import RemoteTriton
from harness.waiting import wait_until
from support import ROW, doubled_plus_one


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(models.text())


def upload(rpc, name):
    model = models.affine(name)
    parameters = {
        "config": {"string_param": json.dumps({"name": name, **model.config})},
        "file:1/model.py": {"bytes_param": model.source.read_bytes()},
    }
    assert rpc.call("RepositoryModelLoad", model_name=name, parameters=parameters).code == "OK"


def await_listing(server, gateway, marker):
    """Returns once the gateway has listed the server's models anew."""
    server.load(models.affine(marker))
    wait_until(lambda: gateway.has_model(marker), "a new listing")


def assert_served_though_unlisted(lab, server, gateway, name):
    ours, real = lab.rpc(gateway.address), lab.rpc(server.address)
    assert name not in [model.name for model in real.call("RepositoryIndex").reply.models]
    assert real.call("ModelReady", name=name).reply.ready
    for method in ("ModelReady", "ModelMetadata", "ModelConfig"):
        assert ours.call(method, name=name) == real.call(method, name=name)
    for transport in TRANSPORTS:
        assert lab.client(gateway.address, transport).infer(name, ROW).output == [3, 5, 7, 9]


def test_a_model_whose_folder_is_gone_is_served_until_it_is_unloaded(lab, server):
    server.load(models.affine("moved"))
    gateway = lab.front(server)
    shutil.rmtree(server.repository / "moved")
    await_listing(server, gateway, "after_the_move")
    assert_served_though_unlisted(lab, server, gateway, "moved")
    assert_served_though_unlisted(lab, server, lab.front(server), "moved")

    server.unload("moved")
    wait_until(lambda: not gateway.has_model("moved"), "the unload to show")
    assert "unknown model" in lab.client(gateway.address, "grpc").infer("moved", ROW).text


def test_a_model_uploaded_through_the_gateway_is_served_at_once(lab, server):
    gateway = lab.front(server, control={"models": True})
    upload(lab.rpc(gateway.address), "sent_through")
    assert_served_though_unlisted(lab, server, gateway, "sent_through")


def test_a_model_uploaded_to_the_server_is_found(lab, server):
    gateway = lab.front(server)
    upload(lab.rpc(server.address), "sent_past")
    wait_until(lambda: gateway.has_model("sent_past"), "the model to be found")
    assert_served_though_unlisted(lab, server, gateway, "sent_past")


def test_a_server_whose_index_takes_seconds_keeps_its_work_and_is_listed_less(lab):
    seconds = 4  # Twice `health.timeout`.
    server = lab.enter_context(RemoteTriton(lab.path("triton"), [models.affine()], seconds))
    gateway, states = lab.front(server), set()
    with CheckedLoad(gateway.address, "affine", doubled_plus_one, clients=3) as load:
        server.slow_down()
        wait_until(server.slow_listings, "a slow listing")
        end = time.monotonic() + 2 * seconds
        while time.monotonic() < end:
            states.update(Admin(gateway).backend_states().values())
            load.advance(10)
    assert states == {"up"}
    assert load.failures == []
    assert server.slow_listings() == 1

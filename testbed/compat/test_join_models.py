"""A node offers only its pool's models, and captures none."""

import pytest

from harness import metrics, models
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.joined import await_holders, joinable, open_gateway, start_node
from harness.waiting import wait_until
from support import ROW

OF_VERSION_1 = [3, 5, 7, 9]
NAMES = ["higher", "both", "retyped"]


@pytest.fixture(scope="module")
def usual(module_lab):
    return module_lab.triton(*(models.affine(name) for name in NAMES))


@pytest.fixture(scope="module")
def odd(module_lab):
    return module_lab.triton(
        models.affine("higher", versions=(9,)),
        models.affine("both", versions=(1, 9)),
        models.affine("retyped", datatype="INT32"),
    )


def assert_nothing_is_captured(lab, gateway, conflicts):
    wait_until(lambda: gateway.metric("tidegate_signature_conflicts") == conflicts, "conflicts", 20)
    for transport in TRANSPORTS:
        client = lab.client(gateway.address, transport)
        for name in NAMES:
            calls = [client.infer(name, ROW) for _ in range(12)]
            assert [answer.output for answer in calls] == [OF_VERSION_1] * 12, name
            assert not gateway.has_model(name, "9")


def test_most_nodes_do_not_outvote_one_dialled_server(usual, odd, lab):
    config = {**joinable(), "scheduling": {"policy": "round-robin"}}
    config["pools"]["main"] = {"backends": [usual.address.grpc]}
    gateway, before = open_gateway(lab, config), odd.successes("both")
    for _ in range(2):
        start_node(lab, gateway, odd)
    assert_nothing_is_captured(lab, gateway, 6)
    assert odd.successes("both") > before, "the version that they share is used"


@pytest.mark.parametrize(("first", "later"), [(1, 0), (0, 2)], ids=["a-tie", "a-minority"])
def test_among_nodes_a_newcomer_or_a_minority_captures_nothing(usual, odd, lab, first, later):
    gateway = open_gateway(lab, {**joinable(), "scheduling": {"policy": "round-robin"}})
    for server in [usual] * first + [odd] + [usual] * later:
        before = gateway.metric("tidegate_backend_up")
        start_node(lab, gateway, server)
        wait_until(lambda n=before: gateway.metric("tidegate_backend_up") > n, "the node")
        wait_until(lambda: gateway.has_model("both"), "its models")
    assert_nothing_is_captured(lab, gateway, 3)


def test_a_dialled_servers_outage_hands_no_model_to_a_higher_version(odd, lab):
    dialled = lab.triton(models.affine("higher"))
    config = {**joinable(), "scheduling": {"hold": "1s"}}
    config["pools"]["main"] = {"backends": [dialled.address.grpc]}
    gateway = open_gateway(lab, config)
    await_holders(gateway, "higher", 1)
    start_node(lab, gateway, odd)
    await_holders(gateway, "retyped", 1)
    dialled.kill()
    wait_until(lambda: not gateway.has_model("higher", "1"), "the server to be given up")
    assert lab.client(gateway.address, "grpc").infer("higher", ROW).code != "OK"


@pytest.mark.parametrize("key", ["join.models", "models"])
def test_models_outside_the_pools_list_are_not_offered(usual, lab, key):
    config = joinable(models=["hi*"]) if key == "join.models" else joinable()
    if key == "models":
        config["pools"]["batch"]["models"] = ["higher"]
    gateway = open_gateway(lab, config)
    start_node(lab, gateway, usual)
    await_holders(gateway, "higher", 1)
    client, rpc = lab.client(gateway.address, "grpc"), lab.rpc(gateway.address)
    assert client.infer("higher", ROW).output == OF_VERSION_1
    assert client.infer("both", ROW).code == "NOT_FOUND"
    assert {model["name"] for model in Admin(gateway).status()["models"]} == {"higher"}
    assert {model.name for model in rpc.call("RepositoryIndex").reply.models} == {"higher"}
    assert {x.name for x in rpc.call("ModelStatistics").reply.model_stats} == {"higher"}


def test_metrics_of_models_outside_the_list_are_not_passed_on(usual, lab):
    gateway = open_gateway(lab, joinable(models=["higher"]))
    start_node(lab, gateway, usual)
    await_holders(gateway, "higher", 1)
    assert lab.client(gateway.address, "grpc").infer("higher", ROW).code == "OK"
    wait_until(lambda: gateway.metric("nv_inference_request_success", model="higher"), "metrics")
    series = metrics.scrape(gateway.address.metrics)
    assert {x.labels["model"] for x in series if "model" in x.labels} - {""} == {"higher"}

"""The gateway learns who holds which model and version, and follows changes."""

from harness import models
from harness.client import TRANSPORTS
from harness.load import CheckedLoad
from harness.messages import floats, grpc_request
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW, doubled_plus_one

ONE = floats([[1]])
# Round robin sends to every server that counts as a holder, so a wrong one shows at once.
EVERY_HOLDER = {"policy": "round-robin"}


def test_follows_a_load_and_an_unload(lab):
    first, second = lab.triton(models.text()), lab.triton()
    gateway = lab.front(first, second)
    rpc = lab.rpc(gateway.address)
    assert rpc.infer(grpc_request("affine", ONE)).code == "NOT_FOUND"

    second.load(models.affine())
    wait_until(lambda: gateway.has_model("affine"), "the new model")
    assert rpc.infer(grpc_request("affine", ONE)).code == "OK"

    second.unload("affine")
    wait_until(lambda: not gateway.has_model("affine"), "the model to go")
    assert [model.name for model in rpc.call("RepositoryIndex").reply.models] == ["text"]


def test_a_model_unloaded_everywhere_fails_without_being_held(lab):
    servers = lab.tritons(2, models.affine(), models.text())
    rpc = lab.rpc(lab.front(*servers, scheduling={"hold": "600s"}).address)
    for server in servers:
        server.unload("affine")
    direct = lab.rpc(servers[0].address)
    for version in ("", "1"):
        request = grpc_request("affine", ONE, version)
        assert rpc.infer(request) == direct.infer(request)


def test_no_version_means_the_highest_that_is_ready_anywhere(lab):
    old = lab.triton(models.affine(versions=(1, 9)))
    new = lab.triton(models.affine(versions=(10,)))
    gateway = lab.front(old, new, scheduling=EVERY_HOLDER)
    clients = [lab.client(gateway.address, transport) for transport in TRANSPORTS]

    def results(version=""):
        answers = [client.infer("affine", ONE, version) for client in clients for _ in range(6)]
        return {(answer.version, *answer.output) for answer in answers}

    assert results() == {("10", 12)}
    assert results("1") == {("1", 3)}
    for _ in range(4):
        generated = fetch(
            gateway.address.http, "POST", "/v2/models/affine/generate", b'{"INPUT": 1}'
        )
        assert generated.json()["model_version"] == "10"
    metadata = lab.rpc(gateway.address).call("ModelMetadata", name="affine").reply
    assert list(metadata.versions) == ["1", "9", "10"]

    new.unload("affine")
    wait_until(lambda: not gateway.has_model("affine", "10"), "version 10 to go")
    assert results() == {("9", 11)}


def test_a_server_that_disagrees_on_a_signature_is_left_out_for_that_model(lab):
    odd = lab.triton(models.affine(datatype="FP64"), models.sleeper())
    usual = lab.tritons(2, models.affine())
    gateway = lab.front(odd, *usual, scheduling=EVERY_HOLDER)

    def conflicts(**labels):
        return gateway.metric("tidegate_signature_conflicts", model="affine", **labels)

    wait_until(lambda: conflicts(backend=odd.address.grpc, version="1"), "the conflict's report")
    assert conflicts() == 1
    assert any(
        "signature" in line and odd.address.grpc in line for line in gateway.log().splitlines()
    )
    rpc = lab.rpc(gateway.address)
    assert rpc.call("ModelMetadata", name="affine").reply.inputs[0].datatype == "FP32"
    with CheckedLoad(gateway.address, "affine", doubled_plus_one) as load:
        load.advance()
    assert load.failures == []
    assert rpc.infer(grpc_request("sleeper", ROW)).code == "OK"

    odd.load(models.affine())
    wait_until(lambda: conflicts() == 0, "the corrected model to be accepted")
    with CheckedLoad(gateway.address, "affine", doubled_plus_one) as load:
        wait_until(lambda: odd.successes("affine"), "the corrected server to get work")
    assert load.failures == []


def test_a_newcomer_does_not_change_a_signature_that_is_being_served(lab):
    newcomer, serving = lab.triton(), lab.triton(models.affine())
    gateway = lab.front(newcomer, serving, scheduling=EVERY_HOLDER)
    newcomer.load(models.affine(datatype="FP64"))
    wait_until(
        lambda: gateway.metric("tidegate_signature_conflicts", backend=newcomer.address.grpc),
        "the conflict's report",
    )
    client = lab.client(gateway.address, "grpc")
    assert [client.infer("affine", ONE).output for _ in range(4)] == [[3]] * 4

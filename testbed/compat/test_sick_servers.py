"""Servers that pass their probes and fail their work, and healthy ones that only seem to."""

import itertools
import signal
import time

import pytest

from harness import models
from harness.client import TRANSPORTS
from harness.load import CheckedLoad
from harness.messages import floats, step
from harness.triton import STICKY_ERROR
from harness.waiting import wait_until
from support import ROW, row_sum
from tenancy import operated

NUMBERS = itertools.count(1)
NO_RETRIES = {"sleeper": {"retry_executed": False}}
# Three failures in a row eject a server. The rest is for requests that were out together.
FEW = 8


@pytest.fixture(scope="module")
def pool(module_lab):
    return module_lab.tritons(4, models.sleeper(fixed_ms=5), models.accumulator())


@pytest.fixture
def servers(pool):
    yield pool
    for server in pool:
        server.heal()


def ready(lab, servers, **tables):
    gateway, admin = operated(lab, *servers, **tables)
    wait_until(lambda: admin.metric("tidegate_model_servers") == 2 * len(servers), "all servers")
    return gateway, admin


def sick(admin):
    return {entry["name"] for entry in admin.status()["backends"] if entry["sick"]}


def ejected(admin, **labels):
    return admin.metric("tidegate_backend_ejected", **labels)


def await_work_on(servers, model="sleeper"):
    for server in servers:
        before = server.successes(model)
        wait_until(lambda x=server, n=before: x.successes(model) > n, "work on each server")


def test_a_poison_request_costs_two_servers_at_most_and_no_other_request(servers, lab, transport):
    gateway, admin = ready(lab, servers)
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
        answer = lab.client(gateway.address, transport).infer("sleeper", ROW, poison=True)
        assert answer.code != "OK"
        assert STICKY_ERROR in answer.text
        lost = {server.address.grpc for server in servers if server.fault}
        assert len(lost) in (1, 2)
        wait_until(lambda: load.failures or sick(admin) == lost, "the servers to count as sick")
        load.advance()

        assert {name for name, state in admin.backend_states().items() if state == "down"} == lost
        assert admin.status()["gpus"] == admin.metric("tidegate_pool_gpus") == 4 - len(lost)
        assert admin.metric("tidegate_backend_up") == 4 - len(lost)
        assert admin.metric("tidegate_backend_sick") == len(lost)
        for name in lost:
            admin.await_warning("gpu", name, "CUDA", "restart")
        # The server's other model has failed nothing yet, and is out too.
        client = lab.client(gateway.address, "grpc")
        assert [whole_sequence(client) for _ in range(8)] == [True] * 8

        for server in servers:
            server.heal()
        admin.await_no_warning()
        assert (sick(admin), admin.status()["gpus"]) == (set(), 4)
        await_work_on(servers)
    assert load.failures == []


def one_request(client):
    return client.infer("sleeper", ROW).output == [10]


def whole_sequence(client):
    """It ends its sequence even after a failure, so that no slot stays taken."""
    sequence = next(NUMBERS)
    first, last = (
        client.infer("accumulator", step(1), sequence_id=sequence, **{flag: True}).output
        for flag in ("sequence_start", "sequence_end")
    )
    return (first, last) == ([1], [32])


@pytest.mark.parametrize("text", ["out of luck", STICKY_ERROR], ids=["plain", "sticky"])
@pytest.mark.parametrize(
    ("model", "work", "tables", "most_lost"),
    [
        pytest.param("sleeper", one_request, {}, 0, id="retried"),
        pytest.param("sleeper", one_request, {"models": NO_RETRIES}, FEW, id="not-retried"),
        pytest.param("accumulator", whole_sequence, {}, FEW, id="sequences"),
    ],
)
def test_a_server_that_fails_what_its_peers_serve_is_ejected(
    servers, lab, model, work, tables, most_lost, text
):
    gateway, admin = ready(lab, servers, **tables)
    clients, results = [lab.client(gateway.address, each) for each in TRANSPORTS * 2], []
    victim = servers[0].address.grpc
    servers[0].fail(text)

    def is_out_after_a_round():
        results.extend(call.result() for call in [lab.background(work, x) for x in clients])
        return victim in sick(admin) or ejected(admin, backend=victim, model=model)

    wait_until(is_out_after_a_round, "the ejection")
    assert all([is_out_after_a_round() for _ in range(20)])
    assert results.count(False) <= most_lost
    assert ejected(admin) == ejected(admin, backend=victim)
    assert sick(admin) == ({victim} if text == STICKY_ERROR else set())


@pytest.mark.parametrize("tables", [{}, {"models": NO_RETRIES}], ids=["retried", "not-retried"])
@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
def test_text_that_a_client_chooses_ejects_nothing(servers, lab, tables, is_busy):
    gateway, admin = ready(lab, servers, **tables)
    clients = [lab.client(gateway.address, each) for each in TRANSPORTS]
    stub = "Stub process 'sleeper_0' is not healthy"
    with CheckedLoad(gateway.address, "sleeper", row_sum, clients=3 * is_busy) as load:
        for words, client in itertools.product((STICKY_ERROR, stub), clients):
            echoed = [
                client.infer("sleeper", {words: ROW["INPUT"]}),
                client.infer("sleeper", floats([[1]]), request_id=words),
                client.infer("sleeper", ROW, request_id=words, fail_with=words),
                *(client.infer("sleeper", ROW, fail_with=words) for _ in range(4)),
            ]
            assert all(words in answer.text for answer in echoed), echoed
            assert client.infer("sleeper", ROW, request_id=words, note=words).output == [10]
            assert (sick(admin), ejected(admin), admin.status()["gpus"]) == (set(), 0, 4), words
    assert load.failures == []
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
        assert (sick(admin), ejected(admin)) == (set(), 0)
        await_work_on(servers)
        admin.await_no_warning()
    assert load.failures == []


@pytest.mark.alone
def test_the_gateways_own_pause_is_not_blamed_on_the_servers(servers, lab):
    gateway, admin = ready(lab, servers)
    before, gate = sum(server.successes("sleeper") for server in servers), lab.gate()
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
        # At least this one is out during the pause, and its reply waits to be read.
        client = lab.client(gateway.address, "grpc")
        call = lab.background(client.infer, "sleeper", ROW, **gate.parameters)
        gate.await_arrivals()
        gateway.signal(signal.SIGSTOP)
        gate.open()
        logged = len(gateway.log())
        time.sleep(5)
        gateway.signal(signal.SIGCONT)
        assert call.result().output == [10]
        assert (ejected(admin), admin.metric("tidegate_backend_up")) == (0, 4)
        await_work_on(servers)
        load.advance()
    assert load.failures == []
    assert admin.metric("tidegate_rescues_total") == admin.metric("tidegate_retries_total") == 0
    assert sum(x.successes("sleeper") for x in servers) - before == len(load.latencies) + 1
    assert "WARN" not in gateway.log()[logged:]

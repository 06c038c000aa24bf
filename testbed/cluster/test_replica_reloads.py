"""Servers join and leave two gateways that share a real Valkey, while sequences run."""

import itertools
import signal
import threading
import time

import pytest

from harness import models
from harness.admin import Admin
from harness.gateway import one_pool
from harness.messages import step
from harness.valkey import Valkey, await_company, start_replicas
from harness.waiting import wait_until
from replicated import Servers, await_everywhere, configuration, start_flood

SEQUENCES = itertools.count(1)


@pytest.fixture(scope="module")
def servers(module_lab):
    return Servers(module_lab)


class Replicas:
    def __init__(self, lab, config, tritons):
        valkey = lab.enter_context(Valkey(lab.path("valkey")))
        self._config = {**config, "replicas": {"valkey": valkey.address, "count": 2}}
        self.gateways = start_replicas(lab, valkey, 2, self._with(tritons))
        self.await_servers(tritons)

    def _with(self, tritons):
        return {**self._config, **one_pool(*(server.address for server in tritons))}

    def list_servers(self, tritons):
        """Each replica notices in its own time."""
        for gateway in self.gateways:
            gateway.configure(self._with(tritons))

    def await_servers(self, tritons):
        wanted = {server.address.grpc: "up" for server in tritons}
        await_everywhere(self.gateways, lambda x: x.backend_states() == wanted, "the servers")


@pytest.mark.alone
def test_a_server_that_leaves_during_a_long_first_step_ends_no_exchange(lab, servers):
    leaver, gate = lab.triton(models.accumulator("slow")), lab.gate()
    config = {**configuration(servers, scan={"cap": 0.4}, other={}), "scheduling": {"hold": "1s"}}
    replicas = Replicas(lab, config, [*servers.tritons, leaver])
    client = lab.client(replicas.gateways[0].endpoints["other"], "grpc")
    start = {"sequence_id": 1, "sequence_start": True, **gate.parameters}
    call = lab.background(client.infer, "slow", step(5), **start)
    gate.await_arrivals()
    leaver.signal(signal.SIGTERM)
    replicas.list_servers(servers.tritons)
    time.sleep(7)
    gate.open()
    assert call.result().output == [5]
    leaver.kill()
    replicas.await_servers(servers.tritons)

    for gateway in replicas.gateways:
        start_flood(lab, gateway, "scan")
    await_everywhere(
        replicas.gateways,
        lambda admin: admin.metric("tidegate_tenant_gpus", tenant="scan") > 0.15,
        "each replica to take up its half of the cap",
    )
    assert servers.gpus("scan") == {"scan": pytest.approx(0.4, rel=0.4)}
    await_company(replicas.gateways)
    for gateway in replicas.gateways:
        assert "panicked" not in gateway.log()
        assert Admin(gateway).tenants()["scan"]["waiting"] > 24


def test_sequences_that_alternate_between_replicas_outlast_reloads(lab, servers):
    replicas, stop = Replicas(lab, {}, servers.tritons), threading.Event()
    lab.callback(stop.set)
    finished, lost = [], []

    def run_sequences(clients):
        while not stop.is_set():
            sequence, state = next(SEQUENCES), 0
            for n in range(4):
                flags = {"sequence_start": n == 0, "sequence_end": n == 3}
                client, state = clients[(sequence + n) % 2], 31 * state + n + 1
                answer = client.infer("accumulator", step(n + 1), sequence_id=sequence, **flags)
                if answer.output != [state]:
                    lost.append(f"step {n}: {answer.text or answer.output}")
                    break
            else:
                finished.append(sequence)

    runs = [
        lab.background(run_sequences, [lab.client(x.address, each) for x in replicas.gateways])
        for each in ("grpc", "http", "stream") * 2
    ]
    for tritons in (servers.tritons[:1], servers.tritons, servers.tritons[1:], servers.tritons):
        replicas.list_servers(tritons)
        replicas.await_servers(tritons)
        goal = len(finished) + 20
        wait_until(lambda goal=goal: lost or len(finished) > goal, "more sequences")
    stop.set()
    for run in runs:
        run.result()
    assert lost == []

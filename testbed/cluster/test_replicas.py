"""Three gateways that share a real Valkey, in front of two real Triton servers.

GPU time is by the servers' own record of each batch. The bounds only tell coordination from its
absence; the benchmark `replicas` measures how closely caps and shares are kept.
"""

import functools
import itertools
import signal
from contextlib import ExitStack

import pytest

from harness import files
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.client import TRANSPORTS
from harness.load import CheckedLoad
from harness.messages import floats, step
from harness.pki import Authority
from harness.valkey import Valkey, await_company, start_replicas
from harness.waiting import wait_until
from replicated import MEASURE_SHARES, Servers, await_everywhere, configuration, start_flood

CAP = 0.6
ROW = floats([[1, 2, 3, 4]])
START, END = {"sequence_start": True}, {"sequence_end": True}
SEQUENCES = itertools.count(1)
PASSWORD = "valkey-4e1d7b90c2a5"


@pytest.fixture(scope="module")
def servers(module_lab):
    return Servers(module_lab)


@pytest.fixture
def valkey(lab):
    return lab.enter_context(Valkey(lab.path("valkey")))


@pytest.fixture
def replicas(lab, servers, valkey):
    return lambda **tenants: start_replicas(lab, valkey, 3, configuration(servers, **tenants))


@pytest.fixture
def flood(lab):
    return functools.partial(start_flood, lab)


def checked_loads(stack, gateways):
    return [
        stack.enter_context(CheckedLoad(gateway.address, "sleeper", lambda row: [sum(row)], 3))
        for gateway in gateways
    ]


def advance(loads):
    for load in loads:
        load.advance(10)


def await_cap(gateways, cap):
    await_everywhere(gateways, lambda x: x.tenants()["scan"]["cap"] == cap, f"a cap of {cap}")


def await_loss(gateways):
    await_everywhere(gateways, lambda x: x.metric("tidegate_valkey_up") == 0, "Valkey's loss")


def billed(admin):
    return sum(int(row["requests"]) for row in admin.usage())


def test_a_cap_holds_through_one_replica_and_through_all(servers, replicas, flood):
    first, *others = replicas(scan={"cap": CAP})
    flood(first, "scan")
    assert servers.gpus("scan") == {"scan": pytest.approx(CAP, rel=0.25)}
    for gateway in others:
        flood(gateway, "scan")
    assert servers.gpus("scan") == {"scan": pytest.approx(CAP, rel=0.25)}
    assert Admin(first).status()["replicas"] == 3
    wait_until(lambda: Admin(first).tenants()["scan"]["gpus"] > 0.6 * CAP, "the sum in `status`")


def test_weights_hold_between_tenants_on_different_replicas(servers, replicas, flood):
    """Without coordination the light tenant, with two replicas, would get two thirds."""
    first, *others = replicas(heavy={"weight": 3}, light={})
    flood(first, "heavy")
    for gateway in others:
        flood(gateway, "light")
    used = servers.gpus("heavy", "light", seconds=MEASURE_SHARES)
    assert used["heavy"] / sum(used.values()) == pytest.approx(0.75, abs=0.06)


def test_a_guarantee_holds_against_a_heavy_tenant_on_other_replicas(servers, replicas, flood):
    first, *others = replicas(assured={"guarantee": 1.5}, heavy={"weight": 9})
    flood(first, "assured")
    for gateway in others:
        flood(gateway, "heavy")
    used = servers.gpus("assured", "heavy", seconds=MEASURE_SHARES)
    assert used["assured"] / sum(used.values()) > 0.6


def test_the_servers_queues_do_not_grow_with_the_replicas(servers, replicas, flood):
    first, *others = replicas(scan={})
    flood(first, "scan", "batcher", in_flight=96)
    with_one = servers.requests_inside()
    for gateway in others:
        flood(gateway, "scan", "batcher", in_flight=96)
    assert servers.requests_inside() < 1.8 * with_one


def test_admin_changes_reach_all_and_outlast_their_restart(servers, replicas):
    gateways = replicas(scan={"cap": CAP}, cms={})
    first, second, third = map(Admin, gateways)
    backend = servers.tritons[0].address.grpc
    first.change("scan", cap=1.5)
    second.change("scan", weight=2)
    third.change("cms", guarantee=0.5)
    third.output("backend", "drain", backend)

    def has_all(admin):
        scan, cms = (admin.tenants()[name] for name in ("scan", "cms"))
        limits = (scan["cap"], scan["weight"], cms["guarantee"])
        return limits == (1.5, 2, 0.5) and admin.backend_states()[backend] == "drained"

    await_everywhere(gateways, has_all, "the changes")
    for gateway in gateways:
        gateway.kill()
    for gateway in gateways:
        gateway.start()
    await_everywhere(gateways, has_all, "the changes after a restart")

    second.output("tenant", "reset", "scan")
    first.output("backend", "resume", backend)
    await_cap(gateways, CAP)
    await_everywhere(gateways, lambda x: x.backend_states()[backend] == "up", "the resumption")


def test_simultaneous_changes_at_different_replicas_are_all_kept(lab, replicas):
    weights = {f"group{number}": number + 2 for number in range(9)}
    gateways = replicas(**{name: {} for name in weights})
    calls = [
        lab.background(Admin(gateway).change, name, weight=weight)
        for gateway, (name, weight) in zip(itertools.cycle(gateways), weights.items())
    ]
    for call in calls:
        call.result()
    await_everywhere(
        gateways,
        lambda admin: all(admin.tenants()[x]["weight"] == weights[x] for x in weights),
        "every change",
    )


def test_usage_adds_up_and_metrics_stay_each_replicas_own(lab, replicas):
    gateways, counts = replicas(scan={}), [3, 5, 9]
    for gateway, count in zip(gateways, counts, strict=True):
        client = lab.client(gateway.address, "grpc")
        assert {client.infer("sleeper", ROW).code for _ in range(count)} == {"OK"}
    gateways[0].signal(signal.SIGTERM)
    assert gateways[0].wait() == 0
    gateways[0].start()
    await_everywhere(gateways, lambda admin: billed(admin) == sum(counts), "the sum of all usage")
    own = [gateway.metric("tidegate_tenant_requests_total") for gateway in gateways]
    assert own == [0, *counts[1:]]


@pytest.mark.parametrize("tenants", [{}, {"ada": {}, "bo": {}}], ids=["anonymous", "tenants"])
def test_a_sequences_steps_may_come_to_any_replica(lab, replicas, tenants):
    """Tenants use the same ids. With several sequences at once, both servers get some."""
    gateways = replicas(**tenants)
    ids = [*itertools.islice(SEQUENCES, 2), *(f"run-{next(SEQUENCES)}" for _ in range(2))]
    states = dict.fromkeys(itertools.product(gateways[0].endpoints, ids), 0)
    client = functools.cache(lab.client)
    # Ids are used again after their end, when they may start on the other server.
    for order in (list(states), list(reversed(states))):
        for turn, flag in enumerate([START, {}, {}, END]):
            for value, (endpoint, sequence) in enumerate(order, 1):
                address = gateways[(turn + value) % 3].endpoints[endpoint]
                answer = client(address, TRANSPORTS[(2 * turn + value // 2) % 3]).infer(
                    "accumulator", step(value), sequence_id=sequence, **flag
                )
                before = 0 if flag is START else states[endpoint, sequence]
                states[endpoint, sequence] = (31 * before + value) % 1_000_003
                assert answer.output == [states[endpoint, sequence]], (turn, answer)


def test_sequences_that_end_at_another_replica_free_their_slots(lab, replicas):
    """The servers have 16 slots in all."""
    first, second, _ = (lab.client(x.address, "grpc", timeout=20) for x in replicas())
    for sequence in itertools.islice(SEQUENCES, 24):
        assert first.infer("accumulator", step(1), sequence_id=sequence, **START).output == [1]
        assert second.infer("accumulator", step(1), sequence_id=sequence, **END).output == [32]


def test_a_server_is_not_drained_while_another_replica_has_a_sequence_on_it(lab, servers, replicas):
    first, *others = gateways = replicas()
    client, sequence = lab.client(first.address, "grpc"), next(SEQUENCES)
    assert client.infer("accumulator", step(1), sequence_id=sequence, **START).output == [1]
    for server in servers.tritons:
        Admin(others[0]).output("backend", "drain", server.address.grpc)

    def await_states(*states):
        await_everywhere(
            gateways, lambda x: sorted(x.backend_states().values()) == list(states), f"{states}"
        )

    await_states("drained", "draining")
    client = lab.client(others[1].address, "grpc")
    assert client.infer("accumulator", step(1), sequence_id=sequence, **END).output == [32]
    await_states("drained", "drained")


def test_killing_a_replica_fails_nothing_on_the_others(lab, replicas, flood):
    victim, *others = gateways = replicas(scan={"cap": 1.5})
    sequence = next(SEQUENCES)
    client = lab.client(victim.address, "grpc")
    assert client.infer("accumulator", step(1), sequence_id=sequence, **START).output == [1]
    with ExitStack() as stack:
        loads, doomed = checked_loads(stack, others), flood(victim, "scan")
        advance(loads)
        victim.kill()
        doomed.kill()
        await_company(others)
        advance(loads)
        client = lab.client(others[0].address, "grpc")
        assert client.infer("accumulator", step(1), sequence_id=sequence, **END).output == [32]
        victim.start().await_ready()
        await_company(gateways)
        loads += checked_loads(stack, [victim])
        advance(loads)
    assert [load.failures for load in loads] == [[], [], []]


def test_killing_valkey_fails_nothing_and_it_is_refilled(lab, servers, valkey, replicas):
    gateways = replicas(scan={})
    admin, sequence = Admin(gateways[0]), next(SEQUENCES)
    admin.change("scan", cap=1.5)
    await_cap(gateways, 1.5)
    client = lab.client(gateways[0].address, "grpc")
    assert client.infer("accumulator", step(1), sequence_id=sequence, **START).output == [1]
    with ExitStack() as stack:
        loads = checked_loads(stack, gateways)
        advance(loads)
        valkey.kill()
        advance(loads)
        await_loss(gateways)
        advance(loads)
        assert any("Valkey" in warning for warning in admin.status()["warnings"])
        admin.await_warning("valkey", "Valkey")
        assert admin.request("PATCH", "/v1/tenants/scan", {"cap": 0.1}).status >= 500
        assert client.infer("accumulator", step(1), sequence_id=sequence, **END).output == [32]
        valkey.start()
        await_company(gateways)
        advance(loads)
    assert [load.failures for load in loads] == [[], [], []]

    # A newcomer knows only what Valkey holds.
    newcomer = lab.gateway(gateways[0].config_file.read_bytes(), env=WITH_ADMIN_TOKEN)
    gateways.append(newcomer)
    await_cap(gateways, 1.5)
    Admin(newcomer).change("scan", cap=1)
    await_cap(gateways, 1)
    assert not any("Valkey" in warning for warning in admin.status()["warnings"])
    for gateway in gateways[:3]:
        gateway.signal(signal.SIGTERM)
        assert gateway.wait() == 0
    sent = 2 + sum(len(load.latencies) for load in loads)
    wait_until(lambda: billed(Admin(newcomer.start())) == sent, f"a usage of {sent} requests", 15)


def test_sequences_move_between_replicas_again_once_valkey_is_back(lab, valkey, replicas):
    """A replica that lacks a pin may guess the right server, so there are several sequences."""
    gateways = replicas(scan={})
    first, second, _ = (lab.client(gateway.address, "grpc") for gateway in gateways)
    older, newer = (list(itertools.islice(SEQUENCES, 4)) for _ in range(2))

    def states(client, sequences, flag):
        return [
            client.infer("accumulator", step(1), sequence_id=x, **flag).output for x in sequences
        ]

    assert states(first, older, START) == [[1]] * 4
    valkey.kill()
    await_loss(gateways)
    assert states(first, newer, START) == [[1]] * 4
    valkey.start()
    await_company(gateways)
    assert states(second, older + newer, END) == [[32]] * 8


def test_a_cap_is_not_exceeded_while_valkey_hangs(servers, valkey, replicas, flood):
    """The first replica has the whole cap when the others get work."""
    first, *others = gateways = replicas(scan={"cap": CAP})
    flood(first, "scan")
    wait_until(lambda: first.metric("tidegate_tenant_gpus") > 0.5 * CAP, "over a third of the cap")
    valkey.signal(signal.SIGSTOP)
    for gateway in others:
        flood(gateway, "scan")
    await_loss(gateways)
    assert servers.gpus("scan") == {"scan": pytest.approx(CAP, rel=0.25)}
    valkey.signal(signal.SIGCONT)
    await_company(gateways)


def test_a_replica_starts_without_valkey_and_joins_later(lab, servers, valkey):
    valkey.kill()
    config = {"replicas": {"valkey": valkey.address, "count": 3}}
    gateway = lab.gateway({**configuration(servers), **config})
    assert lab.client(gateway.address, "grpc").infer("sleeper", ROW).output == [10]
    assert (gateway.metric("tidegate_valkey_up"), gateway.metric("tidegate_replicas")) == (0, 3)
    valkey.start()
    await_company([gateway])


def test_a_new_replica_knows_the_models_of_a_pool_at_zero(lab, servers, valkey):
    listing = files.replace(lab.path("servers"), servers.tritons[0].address.grpc)
    config = {"pools": {"elastic": {"file": listing, "scale_from_zero": True}}}
    (first,) = start_replicas(lab, valkey, 1, config)
    files.replace(listing, "# no servers")
    first.wait_for(lambda: first.metric("tidegate_pool_gpus") == 0, "the pool to empty")
    second = lab.gateway(first.config_file.read_bytes())
    assert second.has_model("sleeper")
    waiting = lab.background(lab.client(second.address, "grpc").infer, "sleeper", ROW)
    second.wait_for(lambda: second.metric("tidegate_pool_gpus_demanded"), "a demand")
    files.replace(listing, servers.tritons[1].address.grpc)
    assert waiting.result().output == [10]


def test_services_with_different_prefixes_stay_apart(lab, servers, valkey):
    config = configuration(servers, scan={"cap": CAP})
    ours = start_replicas(lab, valkey, 2, config)
    Admin(ours[0]).change("scan", cap=1)
    await_cap(ours, 1)
    (other,) = start_replicas(lab, valkey, 1, {**config, "replicas": {"prefix": "other"}})
    await_company(ours)
    assert Admin(other).tenants()["scan"]["cap"] == CAP


def test_the_link_takes_a_password_and_tls(lab, servers):
    authority, stranger = (Authority(lab.path("authority"), f"/CN=CA {n}") for n in (1, 2))
    flags = ["--requirepass", PASSWORD, "--user", "gateway", "on", f">{PASSWORD}", "~*", "+@all"]
    valkey = lab.enter_context(Valkey(lab.path("valkey"), flags, authority.issue("/CN=valkey")))
    password_file = lab.path("password")
    password_file.write_text(f"{PASSWORD}\n")

    def replica(password=None, ca=authority, **keys):
        link = {"valkey": valkey.address, **({"tls": {"ca": ca.certificate}} if ca else {}), **keys}
        config = {**configuration(servers, scan={}), "replicas": link}
        env = {"TIDEGATE_VALKEY_PASSWORD": password} if password else {}
        return lab.gateway(config, env=WITH_ADMIN_TOKEN | env)

    refused = [
        replica(),
        replica("wrong-8c3f1a6d"),
        replica(PASSWORD, ca=stranger),
        replica(PASSWORD, ca=None),
    ]
    admitted = [
        replica(PASSWORD),
        replica(password_file=password_file),
        replica(PASSWORD, username="gateway"),
    ]
    await_company(admitted)
    Admin(admitted[0]).change("scan", cap=1)
    await_cap(admitted, 1)
    for gateway in refused:
        assert gateway.metric("tidegate_valkey_up") == 0
        assert lab.client(gateway.address, "grpc").infer("sleeper", ROW).output == [10]
        gateway.wait_for(lambda gateway=gateway: "Valkey" in gateway.log(), "a warning")
    for gateway in (*refused, *admitted):
        told = gateway.log() + str(Admin(gateway).status())
        assert PASSWORD not in told
        assert "wrong-8c3f1a6d" not in told

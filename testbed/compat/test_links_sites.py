"""Sites that name each other, overflow to them, their loss, and a path's bandwidth."""

import signal
from collections import Counter

import numpy as np
import pytest

from harness import files, models
from harness.address import free_address
from harness.client import TRANSPORTS
from harness.gateway import one_pool
from harness.load import CheckedLoad
from harness.messages import floats, grpc_request
from harness.waiting import wait_until
from harness.web import answers, fetch
from linking import await_models, far_side, listening_at, near_side, started, token_file
from support import ROW, row_sum
from tenancy import await_scan, bearer, with_tokens

NOISE = floats(np.frombuffer(np.random.default_rng(1).bytes(40_000), np.float32)[None])


@pytest.fixture(scope="module")
def servers(module_lab):
    """Both have `sleeper`, and each has a model of its own."""
    sleeper = models.sleeper(width=-1, queue_timeout_us=200_000_000)
    return [module_lab.triton(sleeper, models.affine(name)) for name in ("east", "west")]


def ring(lab, servers, is_one_pool=False, **tables):
    """Each gateway has a server, or `None`, and names the next. Returns them with their admins."""
    addresses, sites = [free_address() for _ in servers], []
    for server, own, following in zip(servers, addresses, np.roll(addresses, -1), strict=True):
        backends = {"local": [server.address.grpc]} if server else {}
        backends.setdefault("local" if is_one_pool else "partner", []).append(following.grpc)
        pools = {name: {"backends": each} for name, each in backends.items()}
        config = {**listening_at(own), "pools": pools, "scheduling": {"hold": "1s"}, **tables}
        sites.append(started(lab, config, ready=False))
    return sites


def counted(lab, gateway, model):
    """The successes in a model's statistics, on both protocols."""
    (entry,) = lab.rpc(gateway.address).call("ModelStatistics", name=model).reply.model_stats
    (other,) = fetch(gateway.address.http, "GET", f"/v2/models/{model}/stats").json()["model_stats"]
    assert other["inference_stats"]["success"]["count"] == entry.inference_stats.success.count
    return entry.inference_stats.success.count


@pytest.mark.parametrize("shape", ["own-pools", "one-pool", "three"])
def test_sites_in_a_circle_count_everything_once(servers, lab, shape):
    sites = ring(lab, [*servers, None] if shape == "three" else servers, shape == "one-pool")
    for gateway, _ in sites:
        await_models(gateway, "east", "west", "sleeper")
    before = sum(server.successes("sleeper") for server in servers)
    with (
        CheckedLoad(sites[0][0].address, "sleeper", row_sum) as one,
        CheckedLoad(sites[1][0].address, "sleeper", row_sum) as two,
    ):
        one.advance()
        two.advance()
    assert one.failures + two.failures == []
    total = sum(server.successes("sleeper") for server in servers)
    assert total - before == len(one.latencies + two.latencies)

    for gateway, admin in sites:
        for transport in TRANSPORTS:
            client = lab.client(gateway.address, transport)
            assert [client.infer(x, ROW).output for x in ("east", "west")] == [[3, 5, 7, 9]] * 2
        assert admin.status()["gpus"] == 2
        assert counted(lab, gateway, "east") == servers[0].successes("east")
        assert counted(lab, gateway, "west") == servers[1].successes("west")
    assert [counted(lab, gateway, "sleeper") for gateway, _ in sites[:2]] == [total] * 2

    lab.callback(servers[0].load, models.affine("east"))
    servers[0].unload("east")
    wait_until(lambda: not any(x.has_model("east") for x, _ in sites), "the model to disappear")
    for gateway, admin in sites:
        rpc = lab.rpc(gateway.address)
        assert "unknown model" in rpc.infer(grpc_request("east", ROW)).text
        ready = rpc.call("RepositoryIndex", ready=True).reply.models
        assert {model.name for model in ready} == {"west", "sleeper"}
        assert admin.status()["gpus"] == 2


@pytest.mark.parametrize("is_one_pool", [False, True])
def test_a_gateway_that_names_itself_uses_its_server_alone(servers, lab, is_one_pool):
    ((gateway, admin),) = ring(lab, servers[:1], is_one_pool)
    await_models(gateway, "sleeper")
    wait_until(lambda: admin.status()["warnings"], "a warning")
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
    assert (load.failures, admin.status()["gpus"]) == ([], 1)
    assert admin.metric("tidegate_backend_requests_total", backend=gateway.address.grpc) == 0
    assert counted(lab, gateway, "sleeper") == servers[0].successes("sleeper")


def test_two_ways_to_one_site_count_it_once(servers, lab):
    far, _ = far_side(lab, servers[0])
    ways = {"direct": far, "detour": near_side(lab, far)[0]}
    pools = {name: {"backends": [way.address.grpc]} for name, way in ways.items()}
    near, admin = started(lab, {"pools": pools})
    wait_until(lambda: admin.metric("tidegate_model_servers", model="east") == 2, "both ways")
    assert lab.client(near.address, "grpc").infer("east", ROW).code == "OK"
    assert admin.status()["gpus"] == 1
    for gateway in (ways["detour"], near):
        assert counted(lab, gateway, "east") == servers[0].successes("east")


def test_work_overflows_to_a_partner_and_comes_back(servers, lab):
    local, remote = servers
    pools = {
        "local": {"backends": [local.address.grpc], "window": 1},
        "partner": {"backends": [far_side(lab, remote)[0].address.grpc]},
    }
    config = {**listening_at(free_address(), prefer=["local"]), "pools": pools}
    near, admin = started(lab, config)
    await_models(near, "east", "west")
    rpc = lab.rpc(near.address)

    def stays_here():
        before = remote.successes("sleeper")
        assert {rpc.infer(grpc_request("sleeper", ROW)).code for _ in range(20)} == {"OK"}
        return remote.successes("sleeper") == before

    assert stays_here()
    gate = lab.gate()
    calls = [rpc.submit(grpc_request("sleeper", ROW, **gate.parameters))]
    assert gate.await_arrivals() == [local.pid]
    calls += [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(40)]
    wait_until(lambda: sum(call.done() for call in calls) >= 30, "the partner's replies")
    assert admin.metric("tidegate_migrations_total") >= 30
    gate.open()
    assert {call.code().name for call in calls} == {"OK"}
    wait_until(stays_here, "the work to come back")


@pytest.mark.parametrize(
    "cut", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda x: x.name
)
def test_cutting_one_of_two_sites_fails_nothing(servers, lab, cut):
    fars = [far_side(lab, server)[0] for server in servers]
    pools = {f"site{n}": {"backends": [far.address.grpc]} for n, far in enumerate(fars)}
    near, admin = started(lab, {"pools": pools})
    await_models(near, "east", "west")
    address = fars[0].address

    def await_work_on_both():
        before = [server.successes("sleeper") for server in servers]
        for server, count in zip(servers, before, strict=True):
            wait_until(lambda x=server, n=count: x.successes("sleeper") > n + 10, "work on both")

    with CheckedLoad(near.address, "sleeper", row_sum) as load:
        await_work_on_both()
        fars[0].signal(cut)
        wait_until(lambda: not near.is_up(address), "the site to count as lost")
        load.advance()
        assert admin.status()["gpus"] == 1
        if cut == signal.SIGKILL:
            fars[0].start()
            await_work_on_both()
    assert load.failures == []


@pytest.mark.parametrize("trouble", ["servers-lost", "cap-of-zero", "token-withdrawn"])
def test_work_leaves_a_site_that_answers_and_can_run_nothing(servers, lab, trouble):
    doomed = lab.triton(models.sleeper(width=-1, queue_timeout_us=200_000_000))
    tokens = token_file(lab, "scan")
    far, admin = far_side(lab, doomed, tenants={"scan": {"token_files": [tokens]}})
    pools = {
        "bad": {"backends": [far.address.grpc], "token_file": token_file(lab, "scan")},
        "good": {"backends": [far_side(lab, servers[0])[0].address.grpc]},
    }
    near, _ = started(lab, {"pools": pools})
    await_models(near, "east")
    with CheckedLoad(near.address, "sleeper", row_sum) as load:
        wait_until(lambda: doomed.successes("sleeper") > 50, "work on the site")
        if trouble == "servers-lost":
            doomed.kill()
        elif trouble == "cap-of-zero":
            admin.change("scan", cap=0)
        else:
            files.replace(tokens, "# none")
            wait_until(lambda: near.metric("tidegate_warnings"), "the refusal")
        load.advance()
    assert load.failures == []
    # Far less than the far side's `hold`.
    assert max(load.latencies) < 30


def test_a_load_and_an_unload_do_not_go_round_a_circle(servers, lab):
    sites = ring(lab, servers, control={"models": True})
    for (gateway, _), server in zip(sites, servers, strict=True):
        await_models(gateway, "east", "west")
        models.affine("spare").install(server.repository)
    rpc = lab.rpc(sites[0][0].address)
    assert rpc.call("RepositoryModelLoad", model_name="spare").code == "OK"
    assert all(answers(server.address.http, "/v2/models/spare/ready") for server in servers)
    assert rpc.call("RepositoryModelUnload", model_name="spare").code == "OK"
    wait_until(lambda: not any(x.has_model("spare") for x, _ in sites), "the model to disappear")


def test_a_lost_servers_model_disappears_from_a_circle(servers, lab):
    doomed = lab.triton(models.affine("north"))
    sites = ring(lab, [doomed, servers[0], None])
    for gateway, _ in sites:
        await_models(gateway, "north", "east")
    doomed.kill()
    wait_until(lambda: not any(x.has_model("north") for x, _ in sites), "the model to disappear")
    wait_until(lambda: all(x.status()["gpus"] == 1 for _, x in sites), "its GPU to disappear")
    assert all(gateway.has_model("east") for gateway, _ in sites)


def test_the_far_cap_is_named_when_a_timeout_passes(servers, lab, transport):
    far, _ = far_side(lab, servers[0], tenants=with_tokens(scan={"cap": 0}))
    near, _ = near_side(lab, far, "scan")
    answer = lab.client(near.address, transport).infer("sleeper", ROW, timeout=300_000)
    assert answer.text.startswith("Request timeout expired")
    assert "tenant 'scan' is at its cap of 0 GPUs" in answer.text


def test_the_far_cap_is_named_to_the_backlog_that_stayed_near(servers, lab):
    far, admin = far_side(lab, servers[0], tenants=with_tokens(scan={"cap": 0}))
    near, near_admin = near_side(lab, far, "scan")
    rpc = lab.rpc(near.address)
    ahead = [rpc.submit(grpc_request("sleeper", floats([[1]] * 64))) for _ in range(50)]
    await_scan(admin, waiting_for="cap")
    wait_until(lambda: near_admin.metric("tidegate_queue_length"), "a backlog at the relay")
    answer = rpc.infer(grpc_request("sleeper", ROW), timeout=2)
    assert answer.code == "DEADLINE_EXCEEDED"
    assert "tenant 'scan' is at its cap of 0 GPUs" in answer.text
    admin.output("tenant", "set", "scan", "--cap", "none")
    assert {call.code().name for call in ahead} == {"OK"}


def test_a_far_refusal_reaches_the_client(servers, lab, transport):
    far, _ = far_side(lab, servers[0], limits={"message_size": "16KiB"})
    near, admin = near_side(lab, far)
    client, large = lab.client(near.address, transport), floats([[0] * 10_000])
    answer = client.infer("sleeper", large)
    assert answer.code != "OK"
    assert "16384" in answer.text or "16 KiB" in answer.text
    assert client.infer("sleeper", ROW).output == [10]
    assert admin.metric("tidegate_retries_total") == 0


@pytest.mark.parametrize("backend", ["gateway", "triton"])
def test_tenants_share_a_bandwidth_and_wait_for_it(servers, lab, backend):
    far = far_side(lab, servers[0])[0] if backend == "gateway" else servers[0]
    tenants = with_tokens(scan={}, other={})
    near, admin = started(lab, {**one_pool(far.address, bandwidth="400kB/s"), "tenants": tenants})
    assert admin.metric("tidegate_pool_bandwidth_bytes_per_second") == 400_000
    # One tenant's requests are a quarter of the other's.
    inputs = {"scan": NOISE, "other": floats(NOISE["INPUT"][:, :2500])}
    done, calls = [], []
    for tenant, count in [("scan", 60), ("other", 240)]:
        rpc, request = (
            lab.rpc(near.address, bearer(tenant)),
            grpc_request("sleeper", inputs[tenant]),
        )
        for _ in range(count):
            calls.append(rpc.submit(request))
            calls[-1].add_done_callback(lambda _, name=tenant: done.append(name))
    await_scan(admin, waiting_for="bandwidth")
    start = len(done) + 10
    wait_until(lambda: len(done) >= start + 75, "the replies")
    counts = Counter(done[start : start + 75])
    assert 0.33 < 4 * counts["scan"] / (4 * counts["scan"] + counts["other"]) < 0.67, counts
    assert {call.code().name for call in calls if call.done()} == {"OK"}
    assert admin.status()["backends"][0]["link"]["bandwidth_bytes_per_second"] == 400_000

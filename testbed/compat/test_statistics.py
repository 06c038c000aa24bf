"""Statistics merged over servers, and the servers' own metrics."""

from collections import Counter

import pytest

from harness import metrics, models
from harness.admin import Admin
from harness.gateway import one_pool
from harness.load import CheckedLoad
from harness.messages import floats
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW, row_sum


def counters(entries):
    """Every counter of some statistics entries in JSON form, summed by version and meaning."""
    found = Counter()
    for entry in entries:
        durations = dict(entry["inference_stats"])
        for batch in entry["batch_stats"]:
            durations |= {
                (batch["batch_size"], k): v for k, v in batch.items() if k != "batch_size"
            }
        for name in ("inference_count", "execution_count"):
            found[entry["version"], name] += entry[name]
        for name, duration in durations.items():
            found[entry["version"], name, "count"] += duration["count"]
            found[entry["version"], name, "ns"] += duration["ns"]
    return found


def merged(gateway, path):
    return fetch(gateway.address.http, "GET", f"/v2/models/{path}").json()["model_stats"]


def test_statistics_are_the_fresh_sum_over_servers(lab):
    servers = lab.tritons(2, models.affine(versions=(1, 2)))
    gateway = lab.front(*servers)
    assert [entry["inference_count"] for entry in merged(gateway, "affine/stats")] == [0, 0]

    # Direct calls give both servers known work, with one batch size in common.
    for server, sizes in zip(servers, ([1, 2], [2, 3]), strict=True):
        for rows in sizes:
            assert lab.client(server.address, "grpc").infer("affine", floats([[1]] * rows)).output
    assert lab.client(gateway.address, "grpc").infer("affine", ROW, "1").output

    def theirs():
        return [entry for server in servers for entry in server.statistics("affine")]

    wait_until(lambda: sum(e["execution_count"] for e in theirs()) == 5, "Triton's own count")
    ours = merged(gateway, "affine/stats")
    assert counters(ours) == counters(theirs())
    assert [entry["version"] for entry in ours] == ["1", "2"]
    assert [batch["batch_size"] for batch in ours[1]["batch_stats"]] == [1, 2, 3]
    assert ours[1]["last_inference"] == servers[1].statistics("affine")[1]["last_inference"]
    assert merged(gateway, "stats") == ours
    assert merged(gateway, "affine/versions/2/stats") == ours[1:]

    reply = lab.rpc(gateway.address).call("ModelStatistics", name="affine").reply
    assert [(e.version, e.inference_count) for e in reply.model_stats] == [("1", 1), ("2", 8)]


@pytest.mark.parametrize("model", ["text", "twice", "sleeper"])
def test_statistics_of_one_server_pass_through(site, lab, model):
    gateway = lab.front(site.first)
    ours, real = (
        lab.rpc(x.address).call("ModelStatistics", name=model) for x in (gateway, site.first)
    )
    assert ours == real
    assert merged(gateway, f"{model}/stats") == site.first.statistics(model)


def test_totals_never_fall(lab):
    model = models.affine()
    staying, changing = lab.tritons(2, model)
    gateway = lab.front(staying, changing)
    seen = [Counter()]

    def work(server, requests):
        client = lab.client(server.address, "grpc")
        before = server.successes("affine")
        for _ in range(requests):
            assert client.infer("affine", ROW).code == "OK"
        wait_until(lambda: server.successes("affine") == before + requests, "Triton's own count")

    def expect(total):
        def reached():
            seen.append(counters(merged(gateway, "affine/stats")))
            assert seen[-1] >= seen[-2]
            return seen[-1]["1", "inference_count"] >= total

        wait_until(reached, f"a total of {total}")
        assert seen[-1]["1", "inference_count"] == total

    work(staying, 1)
    work(changing, 10)
    expect(11)

    changing.kill()
    expect(11)
    changing.start()
    work(changing, 4)
    expect(15)

    # Loading a model again also starts its counters from zero.
    changing.unload("affine")
    expect(15)
    changing.load(model)
    work(changing, 2)
    expect(17)

    gateway.configure(one_pool(staying.address))
    wait_until(lambda: gateway.metric("tidegate_config_reloads_total", result="ok"), "the reload")
    work(staying, 1)
    expect(18)


def test_a_server_that_leaves_and_returns_counts_once(lab):
    staying, roaming = lab.tritons(2, models.affine())
    gateway, client = lab.front(staying, roaming), lab.client(roaming.address, "grpc")

    def pool(*servers):
        gateway.configure(one_pool(*(server.address for server in servers)))
        states = {server.address.grpc: "up" for server in servers}
        wait_until(lambda: Admin(gateway).backend_states() == states, "the pool to change")

    def total():
        return merged(gateway, "affine/stats")[0]["inference_count"]

    for served in (1, 2, 3):
        assert client.infer("affine", ROW).code == "OK"
        wait_until(lambda n=served: total() >= n, "the request's count")
        assert total() == served
        pool(staying)
        assert total() == served
        pool(staying, roaming)


def test_the_servers_own_metrics_are_offered_by_pool_and_backend(site):
    with CheckedLoad(site.gateway.address, "sleeper", row_sum) as load:
        load.advance()
    for pool, server in (("one", site.first), ("two", site.second)):
        where = {"pool": pool, "backend": server.address.grpc}

        def agrees(server=server, where=where):
            ours = site.gateway.metric(
                "nv_inference_request_success", model="sleeper", version="1", **where
            )
            return ours == server.successes("sleeper") > 0

        wait_until(agrees, f"the series of pool {pool}")
        offered = metrics.scrape(site.gateway.address.metrics)
        names = {sample.name for sample in offered if where.items() <= sample.labels.items()}
        assert names >= {sample.name for sample in metrics.scrape(server.address.metrics)}

    # Prometheus's format allows a family only one TYPE line.
    page = fetch(site.gateway.address.metrics, "GET", "/metrics").body.decode()
    assert page.count("# TYPE nv_inference_request_success ") == 1

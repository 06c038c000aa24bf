"""An endpoint's metrics port has the plain `nv_*` series of one Triton, summed over the servers."""

import re
from collections import Counter

import pytest

from harness import metrics, models
from harness.admin import Admin
from harness.credentials import NOBODY
from harness.gateway import one_pool
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import bearer, endpoints, with_tokens

EXECUTIONS = 'nv_inference_exec_count{model="affine",version="1"}'
# Monitors match whole lines, and parse the values as integers.
PLAIN_COUNTER = re.compile(
    r'^(nv_inference_(?!pending)\w+\{model="\w+",(?:reason="\w+",)?version="\d+"\}) (\d+)$', re.M
)


def plain(port, credentials=NOBODY):
    page = fetch(port, "GET", "/metrics", credentials=credentials).body.decode()
    found = PLAIN_COUNTER.findall(page)
    assert len(dict(found)) == len(found)
    return {series: int(value) for series, value in found}


def work(lab, server, requests):
    client, goal = lab.client(server.address, "grpc"), server.successes("affine") + requests
    for _ in range(requests):
        assert client.infer("affine", ROW).code == "OK"
    wait_until(lambda: server.statistics("affine")[0]["execution_count"] == goal, "Triton's count")


@pytest.fixture(scope="module")
def servers(module_lab):
    first = module_lab.triton(models.affine(), models.text())
    second = module_lab.triton(models.affine())
    work(module_lab, first, 2)
    work(module_lab, second, 3)
    return first, second


@pytest.fixture(scope="module")
def gateway(module_lab, servers):
    config = {
        "endpoints": endpoints(
            second={"pools": ["two"]},
            off={"summed_metrics": False},
            public={"metrics": "0.0.0.0:0"},
        ),
        "pools": {
            name: {"backends": [server.address.grpc]}
            for name, server in zip(("one", "two"), servers, strict=True)
        },
        "tenants": with_tokens(by_pool={"pools": ["two"]}, by_model={"models": ["aff*"]}),
    }
    return module_lab.gateway(config)


def total_of(*servers):
    total = Counter()
    for server in servers:
        total.update(plain(server.address.metrics))
    return dict(total)


def test_the_first_scrape_has_every_counter_summed(lab, servers):
    gateway = lab.front(*servers)
    assert plain(gateway.address.metrics) == total_of(*servers)
    assert plain(gateway.address.metrics)[EXECUTIONS] == 5
    # Prometheus's format allows a family only one TYPE line.
    page = fetch(gateway.address.metrics, "GET", "/metrics").body.decode()
    assert page.count("# TYPE nv_inference_exec_count ") == 1


def test_an_endpoint_sums_only_its_pools(gateway, servers):
    assert plain(gateway.endpoints["second"].metrics) == total_of(servers[1])


def test_a_tenant_sees_only_its_pools_and_models(gateway, servers):
    port = gateway.endpoints["public"].metrics
    assert plain(port, bearer("by_pool")) == total_of(servers[1])
    affine = {series: value for series, value in total_of(*servers).items() if "affine" in series}
    assert plain(port, bearer("by_model")) == affine


def test_the_admin_port_and_an_endpoint_that_opts_out_have_none(gateway):
    for port in (gateway.admin_address, gateway.endpoints["off"].metrics):
        theirs = [sample for sample in metrics.scrape(port) if sample.name.startswith("nv_")]
        assert all("backend" in sample.labels for sample in theirs)
        assert metrics.total(port, "nv_inference_exec_count", model="affine") == 5


def test_the_sums_never_fall(lab):
    staying, changing = lab.tritons(2, models.affine())
    gateway, seen = lab.front(staying, changing), [Counter()]

    def expect(total):
        def reached():
            seen.append(Counter(plain(gateway.address.metrics)))
            assert EXECUTIONS in seen[-1]
            assert seen[-1] >= seen[-2]
            return seen[-1][EXECUTIONS] >= total

        wait_until(reached, f"a total of {total}")
        assert seen[-1][EXECUTIONS] == total

    def pool(*servers):
        gateway.configure(one_pool(*(server.address for server in servers)))
        states = {server.address.grpc: "up" for server in servers}
        wait_until(lambda: Admin(gateway).backend_states() == states, "the pool to change")

    expect(0)
    work(lab, staying, 1)
    work(lab, changing, 10)
    expect(11)

    changing.kill()
    expect(11)
    changing.start()
    work(lab, changing, 4)
    expect(15)

    pool(staying)
    work(lab, staying, 1)
    expect(16)
    pool(staying, changing)
    work(lab, changing, 1)
    expect(17)

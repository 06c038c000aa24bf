"""Groups hold across two gateways that share a real Valkey. The bounds are as in test_replicas."""

import pytest

from harness.admin import Admin
from harness.valkey import Valkey, start_replicas
from harness.waiting import wait_until
from replicated import MEASURE_SHARES, Servers, await_everywhere, configuration, start_flood

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def servers(module_lab):
    return Servers(module_lab)


def two_replicas(lab, servers, **limits):
    """`scan` and `reco` are in the group `cms`, and `other` is in none."""
    config = configuration(servers, scan={"group": "cms"}, reco={"group": "cms"}, other={})
    valkey = lab.enter_context(Valkey(lab.path("valkey")))
    return start_replicas(lab, valkey, 2, {**config, "groups": {"cms": limits}})


def test_a_cap_set_at_one_replica_bounds_the_groups_tenants_on_both(lab, servers):
    first, second = gateways = two_replicas(lab, servers)
    Admin(first).output("group", "set", "cms", "--cap", "0.6")
    await_everywhere(gateways, lambda x: x.status()["groups"][0]["cap"] == 0.6, "the cap")
    start_flood(lab, first, "scan")
    assert servers.gpus("scan") == {"scan": pytest.approx(0.6, rel=0.25)}
    start_flood(lab, second, "reco")
    used = servers.gpus("scan", "reco")
    assert sum(used.values()) == pytest.approx(0.6, rel=0.25)
    assert min(used.values()) > 0.15
    wait_until(lambda: Admin(first).status()["groups"][0]["waiting"] > 24, "the sum in `status`")


@pytest.mark.parametrize(("weight", "share"), [(3, 0.75), (0.33, 0.25)])
def test_a_groups_weight_holds_against_a_tenant_on_another_replica(lab, servers, weight, share):
    """Without coordination the group would get a half, and without groups two thirds."""
    first, second = two_replicas(lab, servers, weight=weight)
    for gateway, tenant in ((first, "scan"), (first, "reco"), (second, "other")):
        start_flood(lab, gateway, tenant)
    used = servers.gpus("scan", "reco", "other", seconds=MEASURE_SHARES)
    assert 1 - used["other"] / sum(used.values()) == pytest.approx(share, abs=0.06)

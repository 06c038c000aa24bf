"""A group's tenants share one weight, guarantee and cap."""

import json
import re

import pytest

from harness import metrics, models
from harness.client import TRANSPORTS
from harness.gateway import one_pool
from harness.issuer import SigningKey, issuer_table, publish
from harness.messages import floats, grpc_request
from harness.waiting import wait_until
from support import ROW
from tenancy import (
    OTHER,
    SCAN,
    attempt,
    await_scan,
    bearer,
    first_share,
    operated,
    reload,
    with_tokens,
)


@pytest.fixture(scope="module")
def log(module_lab):
    return module_lab.path("batches")


@pytest.fixture(scope="module")
def server(module_lab, log):
    sleeper = models.sleeper(fixed_ms=0, row_ms=2, max_batch_size=16, log=log)
    return module_lab.triton(sleeper, models.affine())


def in_cms(**limits):
    """The tables in which `scan` and `reco` are in the group `cms`, and `other` is in none."""
    tenants = with_tokens(scan={"group": "cms"}, reco={"group": "cms"}, other={})
    return {"groups": {"cms": limits}, "tenants": tenants}


def cms(admin, *keys):
    (group,) = admin.request("GET", "/v1/groups").json()
    return tuple(group[key] for key in keys)


@pytest.mark.alone
@pytest.mark.parametrize(
    ("limits", "share"),
    [({}, 0.5), ({"weight": 3}, 0.25), ({"weight": 0.1, "guarantee": 0.75}, 0.25)],
    ids=["equal", "weight", "guarantee"],
)
def test_a_templates_subjects_do_not_outvote_one_tenant(server, log, lab, limits, share):
    """Each for itself, the ten subjects would leave the other tenant an eleventh."""
    key = SigningKey()
    users = {"jwt": {"issuer": "campus"}, "per_subject": True, "group": "cms"}
    gateway, admin = operated(
        lab,
        server,
        issuers={"campus": issuer_table(publish(lab.path("jwks"), key))},
        groups={"cms": limits},
        tenants={"users": users, **with_tokens(other={})},
    )
    admin.output("backend", "drain", server.address.grpc)
    log.unlink(missing_ok=True)
    calls = []
    backlogs = [("0", OTHER, 100), *(("1", key.sign(f"user{n}"), 10) for n in range(10))]
    for side, credentials, count in backlogs:
        rpc = lab.rpc(gateway.address, credentials)
        request = grpc_request("sleeper", floats([[1] * 4] * 4), request_id=side)
        calls += [rpc.submit(request) for _ in range(count)]
    wait_until(lambda: admin.metric("tidegate_tenant_waiting") == len(calls), "the backlogs")
    assert cms(admin, "tenants", "waiting") == (10, 100)
    admin.output("backend", "resume", server.address.grpc)
    assert {call.code().name for call in calls} == {"OK"}
    assert first_share(models.read_batches(log)) == pytest.approx(share, abs=0.12)


@pytest.mark.alone
def test_a_cap_bounds_the_sum_of_its_tenants(server, log, lab):
    gateway, admin = operated(lab, server, **in_cms(cap=0.3))
    log.unlink(missing_ok=True)
    request = grpc_request("sleeper", floats([[1] * 4] * 4))
    rpcs = [lab.rpc(gateway.address, bearer(name)) for name in ("scan", "reco")]
    calls = [rpc.submit(request) for _ in range(60) for rpc in rpcs]
    await_scan(admin, waiting_for="group_cap")
    wait_until(lambda: admin.metric("tidegate_group_gpus", group="cms") > 0.1, "its use to show")
    assert {call.code().name for call in calls} == {"OK"}
    batches = models.read_batches(log)
    used, span = sum(x["seconds"] for x in batches), batches[-1]["start"] - batches[0]["start"]
    assert used / span == pytest.approx(0.3, rel=0.4)


def test_a_cap_of_zero_holds_only_its_tenants_and_says_so(server, lab):
    gateway, admin = operated(lab, server, **in_cms(cap=0))
    late = lab.rpc(gateway.address, SCAN).infer(grpc_request("affine", ROW), timeout=2)
    assert late.code == "DEADLINE_EXCEEDED"
    assert "tenant 'scan' is in group 'cms', which is at its cap of 0 GPUs" in late.text

    calls = [lab.background(attempt, gateway.address, each, SCAN) for each in TRANSPORTS]
    calls.append(lab.background(attempt, gateway.address, "grpc", bearer("reco")))
    await_scan(admin, waiting=3, running=0, waiting_for="group_cap")
    wait_until(lambda: admin.metric("tidegate_group_waiting", group="cms") == 4, "all to wait")
    assert re.search(r"^scan in cms .*its group is at its cap", admin.output("status"), re.M)
    assert attempt(gateway.address, "grpc", OTHER) == "OK"
    assert not any(call.done() for call in calls)

    admin.output("group", "set", "cms", "--cap", "none")
    assert [call.result() for call in calls] == ["OK"] * 4


def test_groups_show_in_status_metrics_and_usage(server, lab):
    gateway, admin = operated(lab, server, **in_cms(weight=3, guarantee=0.5, cap=2))
    listed = admin.status()["groups"]
    assert listed == json.loads(admin.output("group", "list", "--json"))
    assert cms(admin, "name", "weight", "guarantee", "cap", "tenants") == ("cms", 3, 0.5, 2, 2)
    for command in (["status"], ["group", "list"]):
        assert re.search(r"^cms +3 +0\.5 +2 ", admin.output(*command), re.M)
    assert [admin.tenants()[name]["group"] for name in ("scan", "other")] == ["cms", None]

    for name, value in {"weight": 3, "guarantee_gpus": 0.5, "cap_gpus": 2}.items():
        assert admin.metric(f"tidegate_group_{name}", group="cms") == value
    assert admin.metric("tidegate_tenant_group", tenant="scan", group="cms") == 1
    assert admin.metric("tidegate_tenant_group", tenant="other") == 0
    for credentials, visible in ((SCAN, {"cms"}), (OTHER, set())):
        samples = metrics.scrape(gateway.address.metrics, credentials)
        assert {x.labels["group"] for x in samples if "group" in x.labels} == visible
        assert attempt(gateway.address, "grpc", credentials) == "OK"

    wait_until(lambda: len(admin.usage()) == 2, "the counts")
    assert {row["tenant"]: row["group"] for row in admin.usage()} == {"scan": "cms", "other": ""}


def test_changes_outlast_a_reload_and_a_crash_until_reset(server, lab):
    gateway, admin = operated(lab, server, **in_cms(weight=2, cap=2))
    assert "5*" in admin.output("group", "set", "cms", "--weight", "5")
    changed = admin.request("PATCH", "/v1/groups/cms", {"cap": 0}).json()
    assert (changed["weight"], changed["cap"]) == (5, 0)
    reload(gateway, {**one_pool(server.address), **in_cms(weight=3, cap=3)})
    assert cms(admin, "weight", "cap") == (5, 0)

    gateway.start().await_ready()
    assert cms(admin, "weight", "cap", "overridden") == (5, 0, ["cap", "weight"])
    call = lab.background(attempt, gateway.address, "grpc", SCAN)
    await_scan(admin, waiting_for="group_cap")
    admin.output("group", "reset", "cms")
    assert call.result() == "OK"
    gateway.start().await_ready()
    assert cms(admin, "weight", "cap", "overridden") == (3, 3, [])


def test_a_bad_change_is_refused_and_changes_nothing(server, lab):
    _, admin = operated(lab, server, **in_cms(cap=2))
    before = admin.status()["groups"]
    for words, clue in [
        (["set", "atlas", "--cap", "1"], "atlas"),
        (["reset", "atlas"], "atlas"),
        (["set", "scan", "--cap", "1"], "cms"),
        (["set", "cms"], "cap"),
        (["set", "cms", "--cap", "-1"], "cap"),
        (["set", "cms", "--guarantee", "-1"], "guarantee"),
        (["set", "cms", "--weight", "0"], "weight"),
        (["set", "cms", "--opportunistic", "true"], "opportunistic"),
    ]:
        result = admin.run("group", *words)
        assert result.returncode in (1, 2), (words, result.stderr)
        assert clue in result.stderr, words
    bodies = [
        {},
        {"cap": -1},
        {"weight": -1},
        {"cap": "1"},
        {"opportunistic": True},
        {"x": 1},
        b"{",
    ]
    for body in bodies:
        assert admin.request("PATCH", "/v1/groups/cms", body).status == 400, body
    assert admin.request("PATCH", "/v1/groups/atlas", {"cap": 1}).status == 404
    assert admin.request("DELETE", "/v1/groups/atlas").status == 404
    assert admin.request("POST", "/v1/groups/cms", {"cap": 1}).status == 405
    assert admin.status()["groups"] == before


def test_a_reload_moves_waiting_work_between_groups_and_out_of_a_removed_one(server, lab):
    def tables(scan, reco, **groups):
        return {"groups": groups, "tenants": with_tokens(scan=scan, reco=reco)}

    paused, free, pool = {"group": "paused"}, {"group": "free"}, one_pool(server.address)
    gateway, admin = operated(lab, server, **tables(paused, paused, paused={"cap": 0}, free={}))
    scan, reco = (
        lab.background(attempt, gateway.address, "grpc", bearer(name)) for name in ("scan", "reco")
    )
    wait_until(lambda: admin.metric("tidegate_group_waiting", group="paused") == 2, "both to wait")

    reload(gateway, {**pool, **tables(free, paused, paused={"cap": 0}, free={})})
    assert scan.result() == "OK"
    assert admin.metric("tidegate_group_waiting", group="paused") == 1

    admin.output("group", "set", "paused", "--weight", "2")
    reload(gateway, {**pool, **tables(free, {}, free={})})
    assert reco.result() == "OK"
    assert [group["name"] for group in admin.status()["groups"]] == ["free"]
    assert admin.metric("tidegate_group_weight", group="paused") == 0
    # Its override is left over, and can still be reset.
    assert admin.request("DELETE", "/v1/groups/paused").status == 200

    gateway.configure({**pool, **tables(paused, {}, free={})})
    admin.await_warning("reload", "paused")
    assert admin.tenants()["scan"]["group"] == "free"

"""An operator's changes outlast reloads, restarts and crashes."""

import http.client
import itertools
import json
import shutil
import signal

import pytest

from harness.gateway import one_pool
from harness.waiting import wait_until
from tenancy import attempt, bearer, operated, reload, requests_by_tenant, two_pools, with_tokens

TENANTS = with_tokens(scan={"cap": 2, "weight": 2}, cms={"cap": 1})


def limits(admin, tenant):
    entry = admin.tenants()[tenant]
    return entry["cap"], entry["weight"]


def test_changes_survive_a_crash(site, lab):
    gateway, admin = operated(lab, site.first, site.second, tenants=TENANTS)
    drained = site.second.address.grpc
    admin.change("scan", cap=4)
    admin.change("cms", cap=None, weight=3)
    admin.output("backend", "drain", drained)
    state = json.loads((gateway.folder / "tidegate.state.json").read_text())
    assert (state["format_version"], state["drained"]) == (1, [drained])
    assert state["tenants"] == {"scan": {"cap": 4}, "cms": {"cap": None, "weight": 3}}

    gateway.start().await_ready()
    assert (limits(admin, "scan"), limits(admin, "cms")) == ((4, 2), (None, 3))
    assert admin.backend_states() == {site.first.address.grpc: "up", drained: "drained"}

    admin.output("tenant", "reset", "cms")
    admin.output("backend", "resume", drained)
    gateway.start().await_ready()
    assert (limits(admin, "scan"), limits(admin, "cms")) == ((4, 2), (1, 1))
    assert set(admin.backend_states().values()) == {"up"}


def test_a_crash_among_many_writes_loses_no_confirmed_change(site, lab):
    gateway, admin = operated(lab, site.first, tenants=TENANTS)
    confirmed, weights = {name: [] for name in TENANTS}, itertools.count(1)

    def write(tenant):
        while True:
            admin.change(tenant, weight=(weight := next(weights)))
            confirmed[tenant].append(weight)

    for _ in range(5):
        goal = max(map(len, confirmed.values())) + 10
        writers = [lab.background(write, tenant) for tenant in TENANTS]
        wait_until(lambda n=goal: min(map(len, confirmed.values())) >= n, "some writes")
        gateway.kill()
        for writer in writers:
            assert isinstance(writer.exception(), OSError | http.client.HTTPException)
        gateway.start()
        for tenant, history in confirmed.items():
            assert limits(admin, tenant)[1] >= history[-1]


def test_a_reload_keeps_overrides_and_other_keys_follow_the_file(site, lab):
    gateway, admin = operated(lab, site.first, tenants=TENANTS)
    admin.change("scan", cap=4)

    def configure(**tenants):
        reload(gateway, {**one_pool(site.first.address), "tenants": with_tokens(**tenants)})

    configure(scan={"cap": 1, "weight": 5})
    assert limits(admin, "scan") == (4, 5)
    configure(cms={})
    assert "scan" not in admin.tenants()
    # This writes the state while the tenant is away.
    admin.change("cms", weight=2)
    gateway.start()
    configure(scan={"cap": 1})
    assert limits(admin, "scan") == (4, 1)
    admin.output("tenant", "reset", "scan")
    assert limits(admin, "scan") == (1, 1)


def test_a_reload_keeps_drains_and_usage_and_the_file_is_still_written(site, lab):
    gateway, admin = operated(lab, site.first, site.second, tenants=TENANTS)
    assert attempt(gateway.address, "grpc", bearer("scan")) == "OK"
    wait_until(lambda: requests_by_tenant(admin), "the count")
    admin.output("backend", "drain", site.second.address.grpc)
    states = {site.first.address.grpc: "up", site.second.address.grpc: "drained"}

    reload(gateway, {"pools": two_pools(site), "tenants": TENANTS})
    assert (admin.backend_states(), requests_by_tenant(admin)) == (states, {"scan": 1})

    admin.change("scan", cap=4)
    gateway.start().await_ready()
    assert (admin.backend_states(), requests_by_tenant(admin)) == (states, {"scan": 1})
    assert limits(admin, "scan") == (4, 2)


def test_usage_is_saved_at_shutdown(site, lab):
    gateway, admin = operated(lab, site.first, tenants=TENANTS)
    for total in (1, 2):
        assert attempt(gateway.address, "grpc", bearer("scan")) == "OK"
        wait_until(lambda n=total: requests_by_tenant(admin) == {"scan": n}, "the count")
        (before,) = admin.usage()
        gateway.signal(signal.SIGTERM)
        assert gateway.wait() == 0
        gateway.start().await_ready()
        (after,) = admin.usage()
        kept = ("requests", "request_bytes", "reply_bytes", "since")
        assert [after[key] for key in kept] == [before[key] for key in kept]


@pytest.mark.parametrize(
    ("contents", "hint"),
    [
        pytest.param("", "", id="empty"),
        pytest.param('{"format_version": 1, "tenants": {"scan": {"ca', "", id="cut-short"),
        pytest.param('{"format_version": 1, "tenants": {"scan": {"cap": -1}}}', "cap", id="value"),
        pytest.param('{"format_version": 2, "tenants": []}', "version", id="newer"),
    ],
)
def test_a_state_file_that_cannot_be_read_stops_the_start(site, lab, contents, hint):
    state = lab.path("state.json")
    state.write_text(contents)
    with pytest.raises(RuntimeError, match=f"(?s)exited.*{state.name}.*{hint}"):
        operated(lab, site.first, tenants=TENANTS, admin={"state": state})
    assert state.read_text() == contents


def test_two_gateways_cannot_share_a_state_file(site, lab):
    state = lab.path("state.json")
    _, admin = operated(lab, site.first, tenants=TENANTS, admin={"state": state})
    admin.change("scan", cap=4)
    with pytest.raises(RuntimeError, match=f"(?s)exited.*{state.name}"):
        operated(lab, site.first, tenants=TENANTS, admin={"state": state})


def test_a_change_that_cannot_be_written_is_refused(site, lab):
    folder = lab.path("state")
    folder.mkdir()
    _, admin = operated(lab, site.first, tenants=TENANTS, admin={"state": folder / "state.json"})
    # Permissions would not stop root.
    shutil.rmtree(folder)
    folder.touch()
    result = admin.run("tenant", "set", "scan", "--cap", "4")
    assert result.returncode == 1
    assert "state.json" in result.stderr
    assert limits(admin, "scan") == (2, 2)

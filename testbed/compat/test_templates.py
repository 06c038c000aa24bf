"""A template gives each subject a tenant of its own, up to a bound."""

from harness import metrics
from harness.credentials import Credentials
from harness.messages import grpc_request
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import attempt, endpoints, identity, operated, templated, tls_table


def subjects(admin):
    return {name for name in admin.tenants() if name.startswith("users:")}


def test_each_subject_gets_the_templates_limits(site, lab, transport):
    gateway, admin, key = templated(lab, site.first, cap=4, weight=2, models=["affine"])
    for subject in ("ada", "bo"):
        assert identity(admin, gateway.address, transport, key.sign(subject)) == f"users:{subject}"
    assert {
        name: (entry["template"], entry["cap"], entry["weight"])
        for name, entry in admin.tenants().items()
    } == {"users": (True, 4, 2), "users:ada": (False, 4, 2), "users:bo": (False, 4, 2)}
    client = lab.client(gateway.address, transport, credentials=key.sign("ada"))
    assert "unknown model" in client.infer("sleeper", ROW).text


def test_patterns_go_by_file_order_and_templates_come_last(site, lab, authority):
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=authority.certificate)
    tenants = {
        "grid": {"certificates": ["/DC=org/*"], "per_subject": True},
        "robots": {"certificates": ["*/CN=robot*"]},
        "cms": {"certificates": ["/DC=org/OU=cms/*"]},
    }
    gateway, admin = operated(
        lab, site.first, endpoints=endpoints(secure={"tls": tls}), tenants=tenants
    )

    def who(subject):
        credentials = Credentials(None, authority.certificate, authority.issue(subject))
        return identity(admin, gateway.endpoints["secure"], "grpc", credentials)

    assert who("/DC=org/OU=cms/CN=robot 1") == "robots"
    assert who("/DC=org/OU=cms/CN=Ada") == "cms"
    assert who("/DC=org/OU=lhcb/CN=Bo Example") == "grid:/DC=org/OU=lhcb/CN=Bo Example"


def test_a_subjects_override_wins_over_its_templates(site, lab):
    gateway, admin, key = templated(lab, site.first, cap=4)
    assert attempt(gateway.address, "grpc", key.sign("ada")) == "OK"
    admin.output("tenant", "set", "users:team/bo", "--cap", "8")
    admin.output("tenant", "set", "users", "--cap", "2", "--weight", "3")
    assert attempt(gateway.address, "grpc", key.sign("team/bo")) == "OK"
    limits = {name: (entry["cap"], entry["weight"]) for name, entry in admin.tenants().items()}
    assert limits == {"users": (2, 3), "users:ada": (2, 3), "users:team/bo": (8, 3)}


def test_the_longest_unused_subject_makes_room(site, lab):
    gateway, admin, key = templated(lab, site.first, max_subjects=3)

    def call(subject):
        assert attempt(gateway.address, "http", key.sign(subject)) == "OK"
        wait_until(lambda: not gateway.metric("tidegate_connections"), "its connection to close")

    for subject in "abcad":
        call(subject)
    assert subjects(admin) == {"users:a", "users:c", "users:d"}

    for number in range(12):
        call(f"user{number}")
    samples = metrics.scrape(gateway.admin_address)
    labelled = {x.labels["tenant"] for x in samples if x.name == "tidegate_tenant_weight"}
    assert labelled - {"users"} == subjects(admin) == {f"users:user{n}" for n in (9, 10, 11)}


def test_a_new_subject_is_refused_while_all_are_in_use(site, lab):
    gateway, admin, key = templated(lab, site.first, max_subjects=2, cap=0)
    rpcs = [lab.rpc(gateway.address, key.sign(subject)) for subject in ("ada", "bo")]
    calls = [rpc.submit(grpc_request("affine", ROW)) for rpc in rpcs]
    wait_until(lambda: admin.metric("tidegate_tenant_waiting") == 2, "both to wait")

    late = key.sign("cy")
    assert lab.rpc(gateway.address, late).call("ServerMetadata").code == "UNAVAILABLE"
    assert fetch(gateway.address.http, "GET", "/v2", credentials=late).status == 503
    assert subjects(admin) == {"users:ada", "users:bo"}

    admin.change("users", cap=None)
    assert [call.code().name for call in calls] == ["OK", "OK"]
    rpcs[0].channel.close()
    wait_until(lambda: attempt(gateway.address, "grpc", late) == "OK", "room for a new subject")

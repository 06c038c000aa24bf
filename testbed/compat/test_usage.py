"""Usage by tenant, pool and model, as CSV and as metrics."""

from datetime import datetime

import pytest

from harness import metrics, models
from harness.client import TRANSPORTS
from harness.messages import grpc_request
from harness.waiting import wait_until
from support import ROW
from tenancy import (
    REFUSED,
    attempt,
    bearer,
    identity,
    operated,
    requests_by_tenant,
    templated,
    two_pools,
    with_tokens,
)

AMOUNTS = ["gpu_seconds", "requests", "request_bytes", "reply_bytes", "wait_seconds"]


def rows(admin):
    return {(row["tenant"], row["pool"], row["model"]): row for row in admin.usage()}


def test_usage_is_split_by_tenant_pool_and_model(site, lab):
    tenants = with_tokens(ada={"pools": ["one"]}, bo={"pools": ["two"]})
    gateway, admin = operated(lab, pools=two_pools(site), tenants=tenants)
    for transport in TRANSPORTS:
        for tenant, model in (("ada", "sleeper"), ("ada", "twice"), ("bo", "sleeper")) * 2:
            client = lab.client(gateway.address, transport, credentials=bearer(tenant))
            assert client.infer(model, ROW).code == "OK"
    wait_until(lambda: requests_by_tenant(admin) == {"ada": 12, "bo": 6}, "the counts")

    def agrees():
        return all(
            admin.metric(f"tidegate_tenant_{amount}_total", tenant=tenant, pool=pool, model=model)
            == pytest.approx(float(row[amount]), abs=1e-3)
            for (tenant, pool, model), row in rows(admin).items()
            for amount in AMOUNTS
        )

    wait_until(agrees, "the metrics to equal the export")
    usage = rows(admin)
    assert {key: row["requests"] for key, row in usage.items()} == {
        ("ada", "one", "sleeper"): "6",
        ("ada", "one", "twice"): "6",
        ("bo", "two", "sleeper"): "6",
    }
    for row in usage.values():
        assert float(row["gpu_seconds"]) > 0
        assert min(int(row["request_bytes"]), int(row["reply_bytes"])) >= 6 * 16
        assert datetime.fromisoformat(row["since"]) <= datetime.fromisoformat(row["until"])
    header, *lines = admin.output("usage").splitlines()
    assert header.split(",") == ["tenant", "pool", "model", *AMOUNTS, "since", "until", "group"]
    assert len(lines) == 3


def test_a_request_that_only_waited_has_no_pool_and_no_gpu_time(lab):
    server = lab.triton(models.sleeper(queue_timeout_us=200_000_000))
    gateway, admin = operated(lab, server, tenants=with_tokens(scan={"cap": 0}))
    request = grpc_request("sleeper", ROW, timeout=200_000)
    assert lab.rpc(gateway.address, bearer("scan")).infer(request).code == "UNAVAILABLE"
    row = wait_until(lambda: rows(admin), "the count")["scan", "", "sleeper"]
    assert (int(row["requests"]), float(row["gpu_seconds"])) == (1, 0)
    assert float(row["wait_seconds"]) > 0


def test_made_up_model_names_add_no_rows(site, lab):
    gateway, admin = operated(lab, site.first, tenants=with_tokens(ada={}))
    rpc = lab.rpc(gateway.address, bearer("ada"))
    for number in range(5):
        assert rpc.infer(grpc_request(f"made-up-{number}", ROW)).code == "NOT_FOUND"
    assert identity(admin, gateway.address, "grpc", bearer("ada")) == "ada"
    assert {row["model"] for row in admin.usage()} - {""} == {"affine"}


def test_a_cell_never_starts_a_formula(site, lab):
    gateway, admin = operated(lab, site.first, tenants=with_tokens(**{"-1-A1": {}}))
    assert identity(admin, gateway.address, "grpc", bearer("-1-A1")) == "'-1-A1"


def test_odd_subjects_keep_their_names(site, lab):
    gateway, admin, key = templated(lab, site.first)
    subjects = ['a","b', ",=1+1", 'x"} 1', "back\\slash\\", "Zoë 李", "a:b/%41?#"]
    for subject in subjects:
        name = f"users:{subject}"
        assert identity(admin, gateway.address, "http", key.sign(subject)) == name
        admin.output("tenant", "set", name, "--weight", "7")
        label = name.replace("\\", "\\\\").replace('"', '\\"')
        assert admin.metric("tidegate_tenant_weight", tenant=label) == 7
    gateway.start()
    assert {name for name, entry in admin.tenants().items() if entry["weight"] == 7} == {
        f"users:{subject}" for subject in subjects
    }


@pytest.mark.parametrize(
    "subject",
    ["a\nforged 1", "a\rforged 1", "\x1b[2Jforged", "\0forged", "x" * 4000],
    ids=["newline", "return", "escape", "null", "long"],
)
def test_a_hostile_subject_is_refused_or_made_harmless(site, lab, subject):
    gateway, admin, key = templated(lab, site.first)
    code = attempt(gateway.address, "http", key.sign(subject))
    assert code in ("OK", REFUSED)
    wait_until(lambda: len(admin.usage()) == (code == "OK"), "its one row, if it was served")
    samples = metrics.scrape(gateway.admin_address)
    assert all(sample.name.startswith(("tidegate_", "nv_")) for sample in samples)
    assert all(len(sample.labels.get("tenant", "")) < 2000 for sample in samples)
    for text in (admin.output("status"), admin.output("tenant", "list"), gateway.log()):
        assert all(x.isprintable() and not x.startswith("forged") for x in text.split("\n"))

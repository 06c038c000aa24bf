"""Who gets the GPU, by the server's own record of each batch.

The server is drained while the backlogs build up, so no result depends on a client's speed.
The tolerances are wide; the benchmarks measure how closely shares and caps are kept.
"""

from types import SimpleNamespace

import pytest

from harness import models
from harness.messages import floats, grpc_request
from harness.waiting import wait_until
from tenancy import bearer, first_share, operated, with_tokens

ROW_MS, BATCH = 2, 16


@pytest.fixture(scope="module")
def gpu(module_lab):
    """Two models that take turns on one device."""
    log, lock = module_lab.path("batches"), module_lab.path("device")
    sleepers = [
        models.sleeper(name, fixed_ms=0, row_ms=ROW_MS, max_batch_size=BATCH, lock=lock, log=log)
        for name in ("sleeper", "second")
    ]
    return SimpleNamespace(server=module_lab.triton(*sleepers), log=log)


@pytest.fixture
def race(gpu, lab):
    def race(tenants, *backlogs, model_of=lambda tenant: "sleeper"):
        """A backlog is a tenant, a source address, the rows of a request, and the rows in all."""
        gateway, admin = operated(lab, gpu.server, tenants=with_tokens(**tenants))
        backend = f"/v1/backends/{gpu.server.address.grpc}"
        gpu.log.unlink(missing_ok=True)
        assert admin.request("POST", f"{backend}/drain").status == 200
        calls = []
        for number, (tenant, source, rows, total) in enumerate(backlogs):
            rpc = lab.rpc(lab.relay(gateway.address, f"127.0.0.{source}"), bearer(tenant))
            inputs = floats([[1] * 4] * rows)
            request = grpc_request(model_of(tenant), inputs, request_id=str(number))
            calls.extend(rpc.submit(request) for _ in range(total // rows))
            wait_until(lambda: admin.metric("tidegate_tenant_waiting") == len(calls), "a backlog")
        assert admin.request("POST", f"{backend}/resume").status == 200
        assert {call.code().name for call in calls} == {"OK"}
        return models.read_batches(gpu.log), admin

    return race


@pytest.mark.parametrize(("weight", "share"), [(1, 0.5), (3, 0.75), (0.33, 0.25)])
def test_shares_follow_weights_and_not_request_counts(race, weight, share):
    tenants = {"small": {"weight": weight}, "large": {}}
    batches, _ = race(tenants, ("small", 2, 1, 400), ("large", 3, BATCH, 400))
    assert first_share(batches) == pytest.approx(share, abs=0.12)


def test_weights_hold_between_models_on_one_gpu(race):
    tenants = {"sleeper": {"weight": 3}, "second": {}}
    batches, _ = race(tenants, ("sleeper", 2, 8, 1200), ("second", 3, 8, 400), model_of=str)
    assert first_share(batches) == pytest.approx(0.75, abs=0.06)


def test_one_tenants_addresses_share_equally(race):
    batches, _ = race({"cms": {}}, ("cms", 2, 4, 400), ("cms", 3, 4, 200))
    assert first_share(batches) == pytest.approx(0.5, abs=0.12)


def test_more_addresses_gain_a_tenant_nothing(race):
    flood = [("flood", source, 4, 200) for source in (3, 4, 5)]
    batches, _ = race({"light": {}, "flood": {}}, ("light", 2, 4, 200), *flood)
    assert first_share(batches) == pytest.approx(0.5, abs=0.12)


def test_a_guarantee_outweighs_a_weight(race):
    tenants = {"assured": {"guarantee": 0.75}, "heavy": {"weight": 9}}
    batches, _ = race(tenants, ("assured", 2, 4, 400), ("heavy", 3, 4, 400))
    assert first_share(batches) > 0.6


def test_an_opportunistic_tenant_comes_after_all_others(race):
    tenants = {"spare": {"opportunistic": True}, "regular": {}}
    batches, _ = race(tenants, ("spare", 2, 4, 200), ("regular", 3, 4, 200))
    assert first_share(batches) == 0


def test_a_cap_bounds_gpu_time_and_usage_records_it(race):
    cap = 0.4
    batches, admin = race({"scan": {"cap": cap}}, ("scan", 2, 4, 500))
    used, span = sum(x["seconds"] for x in batches), batches[-1]["start"] - batches[0]["start"]
    assert used / span < 1.5 * cap
    assert sum(float(row["gpu_seconds"]) for row in admin.usage()) == pytest.approx(used, rel=0.5)

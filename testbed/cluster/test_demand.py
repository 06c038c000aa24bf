"""The metric that an autoscaler follows, and pools that have no server until it acts."""

import signal

import pytest

from changing import await_servers, start_emulator
from harness import files, models
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.client import TRANSPORTS
from harness.gateway import ANY_PORTS
from harness.messages import floats, grpc_request
from harness.rpc import outcome
from harness.waiting import wait_until
from harness.web import fetch

ROW = floats([[1, 2, 3, 4]])


class Scaled:
    """A gateway whose pools scale from zero, with a file for each. All callers are `scan`."""

    def __init__(self, lab, pools=("main",), endpoint=None, **tenant):
        self._files = {name: lab.path(f"{name}.txt") for name in pools}
        for path in self._files.values():
            path.write_text("# None\n")
        config = {
            "pools": {
                name: {"file": x, "scale_from_zero": True} for name, x in self._files.items()
            },
            "endpoints": {"main": {**ANY_PORTS, "tenant": "scan", **(endpoint or {})}},
            "tenants": {"scan": tenant},
            # The models must outlast this.
            "scheduling": {"hold": "1ms"},
        }
        self.gateway = lab.gateway(config, ready=False, env=WITH_ADMIN_TOKEN)
        self.admin = Admin(self.gateway)

    def scale_to(self, **servers):
        """One server in each pool that is named, and none in the others."""
        for name, path in self._files.items():
            files.replace(path, servers[name].address.grpc if name in servers else "# None\n")
        await_servers(self.admin.backend_states, *(x.address.grpc for x in servers.values()))

    def meet(self, **servers):
        """Lets it learn the servers' models, and takes them away again."""
        self.scale_to(**servers)
        self.gateway.await_ready()
        self.scale_to()

    def demand(self, pool="main"):
        return self.admin.metric("tidegate_pool_gpus_demanded", pool=pool)

    def await_waiting(self, count):
        wait_until(lambda: self.admin.tenants()["scan"]["waiting"] >= count, "requests to wait")


@pytest.fixture(scope="module")
def server(module_lab):
    """A request takes a tenth of a second."""
    return module_lab.triton(models.sleeper(fixed_ms=0, row_ms=100, max_batch_size=1))


def submit(lab, scaled, count):
    rpc = lab.rpc(scaled.gateway.address)
    return [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(count)]


def descriptions(lab, gateway):
    """What clients ask before they send work."""
    rpc = lab.rpc(gateway.address)
    replies = [
        rpc.call("ServerReady"),
        rpc.call("RepositoryIndex"),
        *(rpc.call(x, name="sleeper") for x in ("ModelReady", "ModelConfig", "ModelMetadata")),
    ]
    assert {reply.code for reply in replies} == {"OK"}, replies
    assert len(rpc.call("ModelStatistics", name="sleeper").reply.model_stats) == 1
    pages = [fetch(gateway.address.http, "GET", f"/v2/models/sleeper{x}") for x in ("", "/config")]
    return replies, [(page.status, page.json()) for page in pages]


@pytest.mark.parametrize(
    "end", [None, signal.SIGTERM, signal.SIGKILL], ids=["stays", "stops", "dies"]
)
def test_models_stay_and_requests_wait_for_the_first_server(lab, server, end):
    scaled = Scaled(lab)
    assert not scaled.gateway.is_ready()
    wait_until(lambda: scaled.demand() == 1, "demand for a server that tells its models")
    scaled.scale_to(main=server)
    scaled.gateway.await_ready()
    before = descriptions(lab, scaled.gateway)

    scaled.scale_to()
    if end == signal.SIGKILL:
        scaled.gateway.await_stored("sleeper")
    if end is not None:
        scaled.gateway.signal(end)
        scaled.gateway.wait()
        scaled.gateway.start()
    assert descriptions(lab, scaled.gateway) == before
    assert scaled.demand() == 0

    clients = [lab.client(scaled.gateway.address, transport) for transport in TRANSPORTS]
    calls = [lab.background(client.infer, "sleeper", ROW) for client in clients]
    scaled.await_waiting(len(calls))
    wait_until(lambda: scaled.demand() >= 1, "demand")
    scaled.scale_to(main=server)
    assert [call.result().output for call in calls] == [[10]] * len(calls)


def test_demand_returns_to_exactly_zero(lab):
    """An autoscaler would round anything else up to a server."""
    scaled = Scaled(lab)
    scaled.scale_to(main=start_emulator(lab))
    scaled.gateway.await_ready()
    client = lab.client(scaled.gateway.address, "grpc")
    wait_until(lambda: client.infer("echo", ROW).code == "OK" and scaled.demand() > 0, "demand")
    wait_until(lambda: scaled.demand() == 0, "the demand to end")


def test_a_request_waits_only_until_its_deadline(lab, server):
    scaled = Scaled(lab)
    scaled.meet(main=server)
    rpc = lab.rpc(scaled.gateway.address)
    assert rpc.infer(grpc_request("sleeper", ROW), timeout=0.3).code == "DEADLINE_EXCEEDED"
    wait_until(lambda: scaled.demand() == 0, "the demand to end")
    assert rpc.infer(grpc_request("unknown", ROW)).code == "NOT_FOUND"


def test_a_new_servers_models_replace_those_remembered(lab, server):
    scaled = Scaled(lab)
    scaled.meet(main=server)
    scaled.meet(main=start_emulator(lab))
    assert scaled.gateway.has_model("echo")
    assert not scaled.gateway.has_model("sleeper")


def test_work_that_waits_on_a_cap_is_no_demand(lab, server):
    scaled = Scaled(lab, cap=0.2)
    scaled.scale_to(main=server)
    scaled.gateway.await_ready()
    calls = submit(lab, scaled, 300)
    wait_until(lambda: sum(call.done() for call in calls) >= 4, "the cost to be known")
    scaled.await_waiting(200)
    # The backlog would take 20 GPUs to clear in a second.
    wait_until(lambda: 0 < scaled.demand() < 0.6, "demand near the cap")

    scaled.admin.change("scan", cap=4)
    wait_until(lambda: 3 < scaled.demand() < 5, "demand near the higher cap")
    scaled.admin.change("scan", cap=None)
    wait_until(lambda: scaled.demand() > 10, "demand for the whole backlog")


def test_a_paused_tenant_starts_no_server(lab, server):
    scaled = Scaled(lab, cap=0)
    scaled.meet(main=server)
    calls = submit(lab, scaled, 5)
    scaled.await_waiting(len(calls))
    assert scaled.demand() == 0
    scaled.admin.change("scan", cap=0.1)
    wait_until(lambda: scaled.demand() >= 1, "demand for a first server")


def test_an_opportunistic_tenant_asks_only_for_a_first_server(lab, server):
    scaled = Scaled(lab, opportunistic=True)
    scaled.meet(main=server)
    calls = submit(lab, scaled, 300)
    scaled.await_waiting(len(calls))
    wait_until(lambda: scaled.demand() == 1, "demand for a first server")
    scaled.scale_to(main=server)
    wait_until(lambda: sum(call.done() for call in calls) >= 5, "the cost to be known")
    scaled.await_waiting(200)
    assert scaled.demand() < 2


def test_the_preferred_pool_is_asked_first(lab):
    scaled = Scaled(lab, pools=("gpu", "cpu"), endpoint={"prefer": ["gpu"]})
    other = start_emulator(lab)
    scaled.meet(gpu=start_emulator(lab), cpu=other)
    call = lab.rpc(scaled.gateway.address).submit(grpc_request("echo", ROW))
    wait_until(lambda: scaled.demand("gpu") >= 1, "demand on the preferred pool")
    assert scaled.demand("cpu") == 0
    scaled.scale_to(cpu=other)
    assert outcome(call).code == "OK"

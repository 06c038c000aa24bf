"""The installed chart at work: real controllers make its pods and EndpointSlices, and the harness
runs each pod's command in a network namespace, with the pod's own service account.
"""

import json
import re
import signal

import pytest

from changing import await_servers, echo_load
from harness import metrics
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.chart import RELEASE, VALUES_FILES, HelmError
from harness.credentials import Credentials
from harness.kubelet import Kubelet
from harness.kubernetes import Cluster
from harness.messages import floats, grpc_request
from harness.network import Network
from harness.rpc import outcome
from harness.waiting import wait_until
from harness.web import answers, fetch

LAPTOP = VALUES_FILES["laptop"]
ROW = floats([[1, 2, 3, 4]])


@pytest.fixture(scope="module")
def network(module_lab):
    return module_lab.enter_context(Network(module_lab.path("network")))


@pytest.fixture(scope="module")
def cluster(module_lab, network):
    cluster = module_lab.enter_context(Cluster(module_lab.path("cluster"), network.ip))
    cluster.start()
    cluster.define_custom_kinds()
    cluster.controllers.start()
    return cluster


@pytest.fixture
def kubelet(lab, cluster, network):
    return Kubelet(lab, cluster, network)


class Monitor:
    """Reads a gateway pod's admin port as Prometheus does, with the token that changes nothing."""

    def __init__(self, pod):
        self.address = pod.port("admin")
        self.credentials = Credentials(pod.variables["TIDEGATE_READ_TOKEN"])

    def metric(self, name, **labels):
        samples = metrics.scrape(self.address, self.credentials)
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )

    def states(self):
        status = fetch(self.address, "GET", "/v1/status", credentials=self.credentials).json()
        return {entry["name"]: entry["state"] for entry in status["backends"]}

    def await_servers(self, *pods):
        await_servers(self.states, *(pod.port("grpc") for pod in pods))

    def await_work_on(self, pod):
        sent = "tidegate_backend_requests_total"
        wait_until(lambda: self.metric(sent, backend=pod.port("grpc")), "work on a new server")


def slices_of(kubelet):
    return f"/apis/discovery.k8s.io/v1/namespaces/{kubelet.namespace}/endpointslices"


def ready_addresses(kubelet, service):
    query = f"labelSelector=kubernetes.io/service-name={RELEASE}-{service}"
    slices = kubelet.cluster.call("GET", f"{slices_of(kubelet)}?{query}")["items"]
    endpoints = [endpoint for entry in slices for endpoint in entry["endpoints"] or []]
    return [x["addresses"][0] for x in endpoints if x["conditions"]["ready"]]


def test_servers_come_and_go_under_load(lab, cluster, kubelet):
    cluster.install(kubelet.namespace, LAPTOP)
    first = kubelet.run("pool-t4")
    gateway = kubelet.run("gateway")
    monitor = Monitor(gateway)

    with echo_load(lab, gateway.behind("main")) as load:
        # One that is not ready is left alone, although it would answer.
        second, fast = kubelet.start("pool-t4"), kubelet.run("pool-v100")
        monitor.await_servers(first, fast)
        monitor.await_work_on(fast)
        second.report(ready=True)
        monitor.await_servers(first, second, fast)
        assert monitor.metric("tidegate_backend_up", pool="t4") == 2

        # Each of these still passes its probes when the gateway lets go of it.
        for leaving, staying in [(first, [second, fast]), (fast, [second])]:
            leaving.terminate()
            monitor.await_servers(*staying)
            leaving.remove()
            load.advance()

        third = kubelet.run("pool-t4")
        monitor.await_servers(second, third)
        second.report(ready=False)
        monitor.await_servers(third)
        load.advance()
        assert monitor.metric("tidegate_retries_total") == 0

        # A crash comes before any word from Kubernetes.
        second.report(ready=True)
        monitor.await_servers(second, third)
        third.kill()
        load.advance()
        third.remove()
        monitor.await_servers(second)

        # Requests wait while the last server's container restarts.
        second.kill()
        second.report(ready=False)
        wait_until(lambda: 'pool="t4" servers=0' in gateway.log(), "the pool to be empty")
        second.start().report(ready=True)
        monitor.await_servers(second)
        load.advance()


def test_the_watch_outlasts_a_restart_of_the_apiserver(lab, cluster, kubelet):
    cluster.install(kubelet.namespace, LAPTOP)
    old = kubelet.run("pool-t4")
    gateway = kubelet.run("gateway")
    monitor = Monitor(gateway)

    with echo_load(lab, gateway.behind("main")) as load:
        cluster.apiserver.kill()
        try:
            wait_until(lambda: monitor.metric("tidegate_discovery_failing", pool="t4"), "a warning")
            load.advance()
            assert monitor.states() == {old.port("grpc"): "up"}
        finally:
            cluster.start()
            cluster.controllers.start()  # They would back off for a long while.
        new = kubelet.run("pool-t4")
        monitor.await_servers(old, new)
        old.terminate()
        monitor.await_servers(new)
        old.remove()
        load.advance()
    wait_until(lambda: not monitor.metric("tidegate_discovery_failing"), "the warning to end")


def test_a_pool_scales_from_zero_also_for_a_new_gateway_pod(lab, cluster, kubelet):
    values = {
        "pools": {"t4": {"minReplicas": 0, "maxReplicas": 2}, "v100": {"minReplicas": 0}},
        "autoscaling": {"prometheus": "http://prometheus.example.org"},
        "monitoring": {"scrape": True},
    }
    cluster.install(kubelet.namespace, LAPTOP, values)

    def demand():
        return Monitor(gateway).metric("tidegate_pool_gpus_demanded", pool="t4")

    # Prometheus finds a gateway that callers do not, and sees it ask for a first server.
    gateway = kubelet.start("gateway")
    assert not gateway.passes("readiness")
    wait_until(lambda: ready_addresses(kubelet, "admin") == [gateway.ip], "a target to scrape")
    assert ready_addresses(kubelet, "main") == []
    wait_until(lambda: demand() == 1, "demand for a first server")
    scaled = f"/apis/keda.sh/v1alpha1/namespaces/{kubelet.namespace}/scaledobjects"
    (trigger,) = cluster.call("GET", scaled)["items"][0]["spec"]["triggers"]
    samples = metrics.scrape(gateway.port("admin"), Monitor(gateway).credentials)
    of_pool = {x.name for x in samples if x.labels.get("pool") == "t4"}
    assert set(re.findall(r"tidegate_\w+", trigger["metadata"]["query"])) <= of_pool

    server = kubelet.run("pool-t4")
    gateway.await_probe("readiness")
    wait_until(lambda: demand() == 0, "no demand")
    kubelet.scale("pool-t4", 0)
    Monitor(gateway).await_servers()
    server.remove()

    # It saves at SIGTERM, which a kubelet sends first. What it knows may be too new to be on disk.
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0
    gateway.remove()
    gateway = kubelet.run("gateway")
    address = gateway.behind("main")
    assert answers(address.http, "/v2/models/echo/ready")
    assert demand() == 0
    waiting = lab.rpc(address).submit(grpc_request("echo", ROW))
    wait_until(lambda: demand() >= 1, "demand for the waiting request")
    kubelet.scale("pool-t4", 1)
    kubelet.run("pool-t4")
    assert outcome(waiting).code == "OK"


def test_replicas_valkey_tenants_and_the_load_job_work_together(lab, cluster, kubelet):
    tokens = {"cms": "cms-9d41c7e2b05a6f38", "scan": "scan-3b8e5a17f4c09d62"}
    cluster.call(
        "POST", f"{kubelet.api}/secrets", {"metadata": {"name": "tokens"}, "stringData": tokens}
    )
    values = {
        "config": {"tenants": {name: {"token_files": [f"/mnt/tokens/{name}"]} for name in tokens}},
        "gateway": {"replicas": 2, "mounts": {"tokens": {"secret": {"secretName": "tokens"}}}},
        "valkey": {"enabled": True},
        "endpoints": {"lab": {}},
        "loadgen": {
            "enabled": True,
            "resultsClaim": "results",
            "args": [
                *("-m", "echo", "--shape=INPUT:4", "--duration=300ms", "--warmup=1ms"),
                "--header=authorization:Bearer $(TOKEN)",
            ],
            "env": [
                {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "tokens", "key": "scan"}}}
            ],
        },
    }
    cluster.install(kubelet.namespace, LAPTOP, values)
    kubelet.run("pool-t4")
    routes = {f"{RELEASE}-valkey:6379": kubelet.run("valkey").port("valkey")}
    gateways = [kubelet.run("gateway", routes) for _ in range(2)]
    monitor, address = Monitor(gateways[0]), gateways[0].behind("lab")
    wait_until(lambda: monitor.metric("tidegate_valkey_up") == 1, "the link to Valkey")
    wait_until(lambda: monitor.metric("tidegate_replicas") == 2, "the replicas to meet")
    wait_until(lambda: all(any(x.folder.glob("state/*.db*")) for x in gateways), "a store in each")

    jobs = [kubelet.start("loadgen", {f"{RELEASE}-lab:8001": address.grpc}) for _ in range(2)]
    for job in jobs:
        assert job.wait() == 0, job.log()
    results = [json.loads(path.read_text()) for path in (kubelet.claims / "results").iterdir()]
    assert {result["settings"]["seed"] for result in results} == {0, 1}
    assert monitor.metric("tidegate_tenant_requests_total", tenant="scan") > 0

    assert fetch(address.metrics, "GET", "/metrics").status == 401
    seen = {
        x.labels.get("tenant") for x in metrics.scrape(address.metrics, Credentials(tokens["cms"]))
    }
    assert "scan" not in seen

    def change(credentials):
        return fetch(monitor.address, "PATCH", "/v1/tenants/scan", b'{"cap": 1}', {}, credentials)

    assert fetch(monitor.address, "GET", "/metrics").status == 401
    assert change(monitor.credentials).status in (401, 403)
    assert change(Credentials(gateways[0].variables["TIDEGATE_ADMIN_TOKEN"])).status == 200
    other = Monitor(gateways[1])
    wait_until(lambda: other.metric("tidegate_tenant_cap_gpus", tenant="scan") == 1, "the new cap")


def test_an_upgrade_with_a_mistake_changes_nothing_and_a_sound_one_goes_ahead(
    lab, cluster, kubelet
):
    secret = {"metadata": {"name": "tokens"}, "stringData": {"cms": "cms-9d41c7e2b05a6f38"}}
    cluster.call("POST", f"{kubelet.api}/secrets", secret)
    cluster.install(kubelet.namespace, LAPTOP, {"gateway": {"workers": 1}}, hooks=True)
    kubelet.run("pool-t4")
    gateway = kubelet.run("gateway")

    def installed():
        deployment = f"/apis/apps/v1/namespaces/{kubelet.namespace}/deployments/{RELEASE}-gateway"
        config = cluster.call("GET", f"{kubelet.api}/configmaps/{RELEASE}-gateway")["data"]
        return config["tidegate.toml"], cluster.call("GET", deployment)["spec"]

    def upgrade(tenant, args=()):
        mounts = {"tokens": {"secret": {"secretName": "tokens"}}}
        values = {
            "config": {"tenants": {"cms": {"token_files": ["/mnt/tokens/cms"], **tenant}}},
            "gateway": {"mounts": mounts, "args": args},
        }
        helm = lab.background(
            lambda: cluster.install(kubelet.namespace, LAPTOP, values, hooks=True)
        )
        check = kubelet.start("check")
        check.finish()
        return helm, check.log()

    before = installed()
    with echo_load(lab, gateway.behind("main")) as load:
        for tenant, args, word in [({"wieght": 2}, [], "wieght"), ({}, ["--fast"], "--fast")]:
            helm, log = upgrade(tenant, args)
            with pytest.raises(HelmError, match="pre-upgrade"):
                helm.result()
            assert word in log
            assert installed() == before
            load.advance()

    helm, _ = upgrade({"weight": 2})
    helm.result()
    assert "weight = 2" in installed()[0]


def test_slices_are_joined_and_followed_through_a_kubeconfig(lab, cluster, kubelet):
    cluster.install(kubelet.namespace, LAPTOP)
    one, two = kubelet.run("pool-t4"), kubelet.run("pool-t4")
    account = f"{RELEASE}-gateway"
    token = cluster.token(kubelet.namespace, account)
    kubeconfig = cluster.write_kubeconfig(lab.path("kubeconfig"), token, kubelet.namespace)

    def add_slice(name, *pods):
        """Without conditions, which means ready."""
        body = {
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "manual"}},
            "addressType": "IPv4",
            "ports": [{"name": "grpc", "port": 8001}, {"name": "http", "port": 8000}],
            "endpoints": [{"addresses": [pod.ip]} for pod in pods],
        }
        cluster.call("POST", slices_of(kubelet), body)

    def await_only(*pods):
        await_servers(Admin(gateway).backend_states, *(pod.port("grpc") for pod in pods))

    add_slice("a", one)
    config = {"pools": {"main": {"kubernetes": {"service": "manual"}}}}
    gateway = lab.gateway(config, env={"KUBECONFIG": str(kubeconfig), **WITH_ADMIN_TOKEN})
    await_only(one)
    with echo_load(lab, gateway.address) as load:
        # While the controller moves an endpoint, it is in two slices.
        add_slice("b", one, two)
        await_only(one, two)
        cluster.call("DELETE", f"{slices_of(kubelet)}/a")
        load.advance()
        await_only(one, two)
        add_slice("c", two)
        cluster.call("DELETE", f"{slices_of(kubelet)}/b")
        await_only(two)
        load.advance()


def test_an_account_without_the_role_is_reported(lab, cluster, kubelet):
    cluster.call("POST", f"{kubelet.api}/serviceaccounts", {"metadata": {"name": "other"}})
    token = cluster.token(kubelet.namespace, "other")
    kubeconfig = cluster.write_kubeconfig(lab.path("kubeconfig"), token, kubelet.namespace)
    config = {"pools": {"main": {"kubernetes": {"service": "any"}}}}
    env = {"KUBECONFIG": str(kubeconfig), **WITH_ADMIN_TOKEN}
    gateway = lab.gateway(config, ready=False, env=env)
    warnings = wait_until(lambda: Admin(gateway).status()["warnings"], "a warning")
    assert "endpointslices" in " ".join(warnings)
    assert token not in gateway.log()

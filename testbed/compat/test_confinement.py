"""A tenant sees only its own models and pools, however it asks."""

import pytest
from tritonclient.grpc import service_pb2

from harness import metrics
from harness.client import TRANSPORTS
from harness.credentials import NOBODY
from harness.messages import first_output, grpc_request, json_request, texts
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import attempt, bearer, endpoints, send_bytes, two_pools, with_tokens

# Only pool `one` has this model, so it is hidden from both confined tenants.
HIDDEN = "text"
WORD = texts("word")
VISIBLE = {
    "by-model": {"affine", "twice"},
    "by-pool": {"affine", "sleeper", "accumulator", "other", "words"},
}


@pytest.fixture(scope="module")
def gateway(site, module_lab):
    tenants = {
        "free": {},
        "by-model": {"models": ["aff*", "twic?"]},
        "by-pool": {"pools": ["two"]},
        "ensemble-only": {"models": ["twice"]},
    }
    config = {
        "endpoints": endpoints(first={"pools": ["one"]}, public={"metrics": "0.0.0.0:0"}),
        "pools": two_pools(site),
        "tenants": with_tokens(**tenants),
        # Spreads requests over all that a tenant may use.
        "scheduling": {"policy": "round-robin"},
    }
    return module_lab.gateway(config)


@pytest.fixture(params=VISIBLE)
def tenant(request, site):
    before = site.first.statistics(HIDDEN)
    yield request.param
    assert site.first.statistics(HIDDEN) == before


def assert_hidden(ask, tenant):
    """`ask(credentials, model)` tells the tenant the same as for a model that does not exist."""
    absent = str(ask(bearer(tenant), "nope"))
    assert str(ask(bearer(tenant), HIDDEN)) == absent.replace("nope", HIDDEN)


def test_the_hidden_model_serves_others(gateway, lab, transport):
    client = lab.client(gateway.address, transport, credentials=bearer("free"))
    assert client.infer(HIDDEN, WORD).output == ["drow"]


@pytest.mark.parametrize("version", ["", "1", "9"])
def test_grpc_calls_do_not_know_it(gateway, lab, tenant, version):
    def ask(credentials, model):
        rpc = lab.rpc(gateway.address, credentials)
        methods = ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics")
        return [
            *(rpc.call(method, name=model, version=version) for method in methods),
            rpc.call("TraceSetting", model_name=model),
            rpc.infer(grpc_request(model, WORD, version)),
            rpc.stream([grpc_request(model, WORD, version)]),
        ]

    assert_hidden(ask, tenant)


@pytest.mark.parametrize("version", ["", "/versions/1", "/versions/9"])
def test_http_routes_do_not_know_it(gateway, tenant, version):
    prompt = b'{"text_input": "word"}'
    routes = [("GET", end, None) for end in ("", "/ready", "/config", "/stats", "/trace/setting")]
    routes += [("POST", "/infer", json_request(WORD))]
    routes += [("POST", end, prompt) for end in ("/generate", "/generate_stream")]

    def ask(credentials, model):
        path = f"/v2/models/{model}{version}"
        replies = [
            fetch(gateway.address.http, verb, path + end, body, credentials=credentials)
            for verb, end, body in routes
        ]
        return [(reply.status, reply.body) for reply in replies]

    assert_hidden(ask, tenant)


def test_every_message_of_a_stream_is_checked(gateway, lab, tenant):
    allowed = grpc_request("affine", ROW)
    rpc = lab.rpc(gateway.address, bearer(tenant))
    result = rpc.stream([allowed, grpc_request(HIDDEN, WORD), allowed])
    errors = sorted(message.error_message for message in result.reply)
    assert errors == ["", "", f"Request for unknown model: '{HIDDEN}' is not found"]


def test_listings(gateway, lab, tenant):
    rpc = lab.rpc(gateway.address, bearer(tenant))

    def http(verb, path):
        return fetch(gateway.address.http, verb, path, credentials=bearer(tenant)).json()

    assert {x.name for x in rpc.call("RepositoryIndex").reply.models} == VISIBLE[tenant]
    assert {x.name for x in rpc.call("ModelStatistics").reply.model_stats} == VISIBLE[tenant]
    assert {x["name"] for x in http("POST", "/v2/repository/index")} == VISIBLE[tenant]
    assert {x["name"] for x in http("GET", "/v2/models/stats")["model_stats"]} == VISIBLE[tenant]


@pytest.mark.parametrize(
    "spelling",
    [
        "%74ext",
        "%2574ext",
        "/text",
        "./text",
        "text%00",
        "affine/../text",
        "affine%2F..%2Ftext",
        "affine/%2e%2e/text",
        "affine/versions/1%2F..%2F..%2F..%2Ftext",
        "affine/versions/../../text",
    ],
)
def test_no_spelling_of_a_path_reaches_it(gateway, tenant, spelling):
    requests = [("GET", end, None) for end in ("", "/config", "/stats", "/trace/setting")]
    for verb, end, body in [*requests, ("POST", "/infer", json_request(WORD))]:
        path = f"/v2/models/{spelling}{end}"
        reply = fetch(gateway.address.http, verb, path, body, credentials=bearer(tenant))
        assert reply.status in (400, 404), (path, reply.body)


def name_field(name, tag=b"\x0a"):
    return tag + bytes([len(name)]) + name.encode()


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(name_field("affine") + name_field(HIDDEN), id="repeated"),
        pytest.param(name_field("affine") + name_field(HIDDEN, b"\x8a\x00"), id="padded-tag"),
        pytest.param(name_field("affine") + b"\x0a\x84\x00text", id="padded-length"),
        pytest.param(
            name_field("affine") + name_field(HIDDEN, b"\x8a\x80\x80\x80\x10"), id="tag-overflow"
        ),
        pytest.param(name_field(HIDDEN) + b"\x7b" + name_field("affine") + b"\x7c", id="group"),
        pytest.param(name_field(HIDDEN) + b"\x08\x01", id="wrong-wire-type"),
    ],
)
def test_no_spelling_of_a_message_reaches_it(gateway, lab, tenant, names):
    rpc = lab.rpc(gateway.address, bearer(tenant))
    request = grpc_request("", WORD).SerializeToString() + names
    assert send_bytes(rpc, "ModelInfer", request).code != "OK"
    streamed = send_bytes(rpc, "ModelStreamInfer", request)
    assert b"drow" not in (streamed.reply or b"")
    for method in ("ModelMetadata", "ModelConfig", "ModelStatistics"):
        assert HIDDEN.encode() not in (send_bytes(rpc, method, names).reply or b""), method


def test_the_last_of_repeated_names_counts_as_in_triton(gateway, lab, tenant):
    request = name_field(HIDDEN) + grpc_request("affine", ROW, "1").SerializeToString()
    reply = send_bytes(lab.rpc(gateway.address, bearer(tenant)), "ModelInfer", request).reply
    assert first_output(service_pb2.ModelInferResponse.FromString(reply)) == [3, 5, 7, 9]


def test_an_allowed_ensemble_may_call_a_hidden_model(gateway, lab, transport):
    client = lab.client(gateway.address, transport, credentials=bearer("ensemble-only"))
    assert client.infer("twice", ROW).output == [7, 11, 15, 19]
    assert "unknown model" in client.infer("affine", ROW).text


def test_work_and_statistics_stay_in_the_tenants_pools(site, gateway, lab):
    earlier = site.first.successes("affine")
    assert lab.client(site.first.address, "grpc").infer("affine", ROW).code == "OK"
    # Triton may count a request after it has replied.
    wait_until(lambda: site.first.successes("affine") > earlier, "the direct call to be counted")
    before = site.first.successes("affine")
    for transport in TRANSPORTS * 4:
        assert attempt(gateway.address, transport, bearer("by-pool")) == "OK"
    assert site.first.successes("affine") == before

    rpc = lab.rpc(gateway.address, bearer("by-pool"))

    def counted():
        entries = rpc.call("ModelStatistics", name="affine").reply.model_stats
        return sum(entry.inference_stats.success.count for entry in entries)

    wait_until(lambda: counted() == site.second.successes("affine"), "its own pool's count")


def test_a_tenant_and_an_endpoint_with_no_pool_in_common(gateway, lab):
    rpc = lab.rpc(gateway.endpoints["first"], bearer("by-pool"))
    assert list(rpc.call("RepositoryIndex").reply.models) == []
    assert "unknown model" in rpc.infer(grpc_request("affine", ROW)).text


def test_a_public_metrics_port_shows_each_tenant_only_its_own(site, gateway, lab, tenant):
    for name in ("free", "free", tenant):
        assert attempt(gateway.address, "grpc", bearer(name)) == "OK"
    port = gateway.endpoints["public"].metrics
    for credentials in (NOBODY, bearer("wrong")):
        assert fetch(port, "GET", "/metrics", credentials=credentials).status == 401

    def values(samples, label):
        return {sample.labels.get(label, "") for sample in samples} - {""}

    own, everything = metrics.scrape(port, bearer(tenant)), metrics.scrape(gateway.admin_address)
    assert values(own, "tenant") == {tenant}
    assert values(own, "model") == VISIBLE[tenant]
    assert values([x for x in own if x.name.startswith("nv_")], "model") == VISIBLE[tenant]
    if tenant == "by-pool":
        assert values(own, "pool") == {"two"}
        assert values(own, "backend") == {site.second.address.grpc}
    assert values(everything, "tenant") >= {tenant, "free"}
    assert HIDDEN in values(everything, "model")

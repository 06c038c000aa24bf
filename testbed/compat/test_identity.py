"""Each way for a caller to become a tenant, and the order in which they count."""

import socket
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2

from harness.address import split
from harness.admin import Admin
from harness.credentials import NOBODY, Credentials
from harness.gateway import one_pool
from harness.issuer import SigningKey, issuer_table, publish
from harness.pki import DAY, Authority, grid_proxy
from harness.relay import proxy_header
from harness.rpc import Stream
from harness.waiting import PATIENCE
from harness.web import fetch
from support import ROW
from tenancy import (
    CUT_OFF,
    REFUSED,
    bearer,
    endpoints,
    hashed,
    identity,
    operated,
    reload,
    tls_table,
    two_pools,
)

SITE, RACK, BALANCER, ELSEWHERE = "127.0.0.65", "127.0.0.70", "127.0.0.200", "127.0.0.9"
CMS = "/DC=org/DC=example/OU=cms"


@pytest.fixture(scope="module")
def campus(site, module_lab, authority):
    """One gateway with every way in, and the tokens and certificates to try on it."""
    path, key = module_lab.path, SigningKey()
    # One CA has a revocation list and one has none. The third only has the name of the first.
    partner = Authority(path("ca"), "/DC=org/DC=example/CN=Partner CA")
    impostor = Authority(path("ca"), "/DC=org/DC=example/CN=Example CA")
    certificates = {
        "cms": authority.issue(f"{CMS}/CN=Ada Example"),
        "atlas": authority.issue("/DC=org/DC=example/OU=atlas/CN=node7"),
        "partner": partner.issue(f"{CMS}/CN=Bo Example"),
        "nobodys": authority.issue("/DC=org/DC=example/OU=atlas/CN=node77"),
        "slash-in-a-value": authority.issue(r"/DC=org/DC=example\/OU=cms/CN=Eve"),
        "slash-after-a-star": authority.issue(r"/DC=org/CN=Eve\/OU=atlas/CN=node7"),
        "expired": authority.issue(f"{CMS}/CN=Ada Example", -DAY),
        "revoked": authority.issue(f"{CMS}/CN=Ada Example"),
        "untrusted": impostor.issue(f"{CMS}/CN=Ada Example"),
    }
    certificates["grid-proxy"] = grid_proxy(certificates["cms"])
    cas = partner.install(authority.install(path("certificates"), [certificates["revoked"]]))
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=cas)

    token_file = path("tokens")
    token_file.write_text(f"#comment\n\n{bearer('filed').token}\r\n{hashed('second-line')}\n")
    tokens = {
        **{name: bearer(name).token for name in ("plain", "hashed", "filed", "wrong")},
        "filed-hash": "second-line",
        "comment": "#comment",
        "the-hash-itself": hashed(bearer("hashed").token),
        "cut-short": bearer("plain").token[:-1],
        "jwt": key.sign("ada").token,
        "other-jwt": key.sign("robot-3").token,
        "nobodys-jwt": key.sign("eve").token,
        "expired-jwt": key.sign("ada", exp=1_000_000_000).token,
    }
    gateway, admin = operated(
        module_lab,
        site.first,
        endpoints=endpoints(
            secure={"tls": tls},
            owned={"tls": tls, "tenant": "owner"},
            balanced={"proxy_protocol": [f"{BALANCER}/31"]},
            balanced_tls={"proxy_protocol": [BALANCER], "tls": tls},
        ),
        issuers={"campus": issuer_table(publish(path("jwks"), key))},
        tenants={
            "plain": {"tokens": [tokens["plain"]]},
            "hashed": {"tokens": [hashed(tokens["hashed"])]},
            "filed": {"token_files": [token_file]},
            "ada": {"jwt": {"issuer": "campus", "subjects": ["ada"]}},
            "robots": {"jwt": {"issuer": "campus", "subjects": ["robot-*"]}},
            "cms": {"certificates": [f"{CMS}/*"]},
            "atlas": {"certificates": ["*/OU=atlas/CN=node?"]},
            "site": {"networks": ["127.0.0.64/26", "192.0.2.0/24"]},
            "rack": {"networks": [RACK, "2001:db8::/32"]},
            "balancers": {"networks": [f"{BALANCER}/31"]},
            "owner": {},
        },
    )
    return SimpleNamespace(gateway=gateway, admin=admin, tokens=tokens, certificates=certificates)


@pytest.fixture
def who(campus, lab, authority, transport):
    def who(endpoint="main", token=None, certificate=None, source=ELSEWHERE, preamble=b""):
        credentials = Credentials(
            token and campus.tokens[token],
            None if endpoint in ("main", "balanced") else authority.certificate,
            certificate and campus.certificates[certificate],
        )
        address = lab.relay(campus.gateway.endpoints[endpoint], source, preamble)
        return identity(campus.admin, address, transport, credentials)

    return who


def test_a_good_token_names_its_own_tenant(who):
    expected = {
        "plain": "plain",
        "hashed": "hashed",
        "filed": "filed",
        "filed-hash": "filed",
        "jwt": "ada",
        "other-jwt": "robots",
    }
    assert {token: who(token=token) for token in expected} == expected


@pytest.mark.parametrize(
    "token", ["wrong", "cut-short", "the-hash-itself", "comment", "nobodys-jwt", "expired-jwt"]
)
def test_a_bad_token_is_refused_and_nothing_else_is_tried(who, token):
    assert who(token=token) == REFUSED
    assert who("owned", token, "cms", SITE) == REFUSED


def test_a_good_certificate_names_its_own_tenant(who):
    expected = {"cms": "cms", "atlas": "atlas", "partner": "cms"}
    assert {name: who("secure", certificate=name) for name in expected} == expected


@pytest.mark.parametrize("certificate", ["nobodys", "slash-in-a-value", "slash-after-a-star"])
def test_nobodys_certificate_is_refused_and_nothing_else_is_tried(who, certificate):
    assert who("owned", certificate=certificate, source=SITE) == REFUSED


@pytest.mark.parametrize("certificate", ["expired", "revoked", "untrusted", "grid-proxy"])
def test_an_invalid_certificate_is_refused_and_nothing_else_is_tried(who, certificate):
    assert who("owned", certificate=certificate, source=SITE) in (REFUSED, CUT_OFF)


def test_the_longest_prefix_names_the_tenant(who):
    assert [who(source=source) for source in (SITE, RACK, ELSEWHERE)] == ["site", "rack", REFUSED]


def test_precedence(who):
    assert who("owned", "plain", "cms", SITE) == "plain"
    assert who("owned", None, "cms", SITE) == "cms"
    assert who("owned", None, None, SITE) == "site"
    assert who("owned") == "owner"
    assert who("secure") == REFUSED


@pytest.mark.parametrize("version", [1, 2])
def test_a_listed_balancer_gives_the_callers_address(who, version):
    def behind(caller, endpoint="balanced"):
        return who(endpoint, source=BALANCER, preamble=proxy_header(version, caller))

    assert behind("192.0.2.7") == "site"
    assert behind("2001:db8::7") == "rack"
    assert behind("192.0.2.7", "balanced_tls") == "site"
    assert behind("198.51.100.7") == REFUSED


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("endpoint", "source"), [("balanced", RACK), ("main", BALANCER)])
def test_a_proxy_header_from_anyone_else_fails_the_connection(
    campus, lab, version, endpoint, source
):
    address = lab.relay(
        campus.gateway.endpoints[endpoint], source, proxy_header(version, "192.0.2.7")
    )
    assert lab.rpc(address).call("ServerMetadata").code == "UNAVAILABLE"
    with socket.create_connection(split(address.http), PATIENCE) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nhost: example.org\r\n\r\n")
        assert connection.recv(12) in (b"", b"HTTP/1.1 400")


@pytest.mark.parametrize(
    "header", [b"PROXY UNKNOWN\r\n", b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0"], ids=["v1", "v2"]
)
def test_a_balancers_own_connection_has_its_own_address(who, header):
    assert who("balanced", source=BALANCER, preamble=header) == "balancers"


def test_only_a_balancer_must_send_the_header(who):
    assert who("balanced", source=BALANCER) == CUT_OFF
    assert who("balanced", source=SITE) == "site"


def test_forwarding_headers_are_not_believed(campus):
    headers = {"x-forwarded-for": "192.0.2.7", "forwarded": "for=192.0.2.7"}
    assert fetch(campus.gateway.address.http, "GET", "/v2", None, headers).status == 401


@pytest.mark.parametrize(
    "values",
    [[""], ["Bearer"], ["{}"], ["Basic {}"], ["Bearer {} more"], ["Bearer {}", "Bearer wrong"]],
    ids=str,
)
def test_a_malformed_header_is_refused_and_nothing_else_is_tried(campus, lab, values):
    address = lab.relay(campus.gateway.address, SITE)
    values = [value.format(campus.tokens["plain"]) for value in values]
    rpc = lab.rpc(address)
    assert rpc.call("ServerMetadata").code == "OK"
    rpc.headers = tuple(("authorization", value) for value in values)
    assert rpc.call("ServerMetadata").code == REFUSED
    assert rpc.call("ServerReady").code == "OK"
    headers = "".join(f"authorization: {value}\r\n" for value in values)
    with socket.create_connection(split(address.http), PATIENCE) as connection:
        connection.sendall(f"GET /v2 HTTP/1.1\r\nhost: example.org\r\n{headers}\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_each_request_on_a_connection_is_identified_anew(campus, lab):
    rpc, codes = lab.rpc(campus.gateway.address), []
    for credentials in (bearer("plain"), NOBODY, bearer("wrong"), bearer("hashed")):
        rpc.headers = tuple(credentials.headers.items())
        codes.append(rpc.call("ServerMetadata").code)
    assert codes == ["OK", REFUSED, REFUSED, "OK"]


@pytest.mark.parametrize("expect", [b"", b"expect: 100-continue\r\n"])
def test_http_is_refused_before_its_body_is_read(campus, expect):
    before = campus.admin.metric("tidegate_unauthenticated_total")
    head = b"POST /v2/models/affine/infer HTTP/1.1\r\nhost: example.org\r\n"
    with socket.create_connection(split(campus.gateway.address.http), PATIENCE) as connection:
        connection.sendall(head + expect + b"content-length: 1000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert campus.admin.metric("tidegate_unauthenticated_total") == before + 1


def test_a_stream_is_refused_before_its_first_message(campus, lab):
    with pytest.raises(grpc.RpcError) as refusal:
        Stream(lab.rpc(campus.gateway.address)).receive()
    assert refusal.value.code().name == REFUSED


def test_only_the_servers_health_needs_no_identity(campus, lab):
    rpc = lab.rpc(campus.gateway.address)
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    codes = {method: rpc.call(method).code for method in methods if method != "ModelStreamInfer"}
    assert codes == dict.fromkeys(codes, REFUSED) | {"ServerLive": "OK", "ServerReady": "OK"}
    health = health_pb2_grpc.HealthStub(rpc.channel)
    reply = health.Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING

    closed = ["", "/models/affine/ready", "/models/stats", "/trace/setting", "/logging"]
    expected = dict.fromkeys(closed, 401) | {"/health/live": 200, "/health/ready": 200}
    http = campus.gateway.address.http
    assert {path: fetch(http, "GET", f"/v2{path}").status for path in expected} == expected


def test_without_tenants_everyone_is_anonymous(site, lab, transport):
    gateway = lab.front(site.first)
    for credentials in (NOBODY, bearer("wrong")):
        assert identity(Admin(gateway), gateway.address, transport, credentials) == "anonymous"


def test_each_experiment_has_its_own_endpoint_and_pools(site, lab, transport):
    pools = {"cms": "one", "atlas": "two"}
    own = {name: {"tenant": name, "pools": [pool]} for name, pool in pools.items()}
    tables = {"endpoints": endpoints(**own), "tenants": {name: {} for name in pools}}
    gateway, admin = operated(lab, pools=two_pools(site), **tables)
    for name in pools:
        assert identity(admin, gateway.endpoints[name], transport) == name
    assert {row["tenant"]: row["pool"] for row in admin.usage()} == pools


def test_a_withdrawn_network_or_endpoint_tenant_ends_open_connections_access(site, lab, transport):
    tenants = {"site": {"networks": [SITE]}, "owner": {}}
    gateway = lab.front(site.first, endpoints=endpoints(main={"tenant": "owner"}), tenants=tenants)
    clients = [lab.client(lab.relay(gateway.address, x), transport) for x in (SITE, ELSEWHERE)]
    assert [client.infer("affine", ROW).code for client in clients] == ["OK"] * 2
    reload(gateway, {**one_pool(site.first.address), "tenants": {"site": {}, "owner": {}}})
    assert [client.infer("affine", ROW).code for client in clients] == [REFUSED] * 2

"""TLS on endpoints and to servers, with files that change while the gateway runs."""

import http.client
from datetime import timedelta

import pytest

from harness import files, models
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.credentials import Credentials, KeyPair
from harness.gateway import one_pool
from harness.pki import SERVER_NAME, Authority
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import CUT_OFF, REFUSED, attempt, endpoints, tls_table

EVERYONE = {"everyone": {"certificates": ["*"]}}


@pytest.fixture
def stranger(lab):
    return Authority(lab.path("ca"), "/CN=Another CA")


def secure(lab, site, tls, **tables):
    gateway = lab.front(site.first, endpoints=endpoints(secure={"tls": tls}), **tables)
    return gateway, gateway.endpoints["secure"]


def verdicts(address, credentials):
    return {attempt(address, transport, credentials) for transport in TRANSPORTS}


def copy(source, target):
    for name in ("certificate", "key"):
        files.replace(getattr(target, name), getattr(source, name).read_bytes())


def test_all_three_ports_speak_only_tls(site, lab, authority):
    _, address = secure(lab, site, tls_table(authority.issue("/CN=gateway")))
    trusting = Credentials(ca=authority.certificate)
    assert verdicts(address, trusting) == {"OK"}
    assert b"tidegate_" in fetch(address.metrics, "GET", "/metrics", credentials=trusting).body
    assert verdicts(address, Credentials()) == {CUT_OFF}
    with pytest.raises((OSError, http.client.HTTPException)):
        fetch(address.metrics, "GET", "/metrics")


def test_a_required_certificate_is_needed_even_for_health(site, lab, authority, stranger):
    ca = authority.certificate
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=ca, require_client_certificate=True)
    _, address = secure(lab, site, tls)
    assert verdicts(address, Credentials(None, ca, authority.issue("/CN=ada"))) == {"OK"}
    for pair in (None, stranger.issue("/CN=ada")):
        credentials = Credentials(None, ca, pair)
        assert verdicts(address, credentials) == {CUT_OFF}
        assert lab.rpc(address, credentials).call("ServerLive").code == "UNAVAILABLE"


def test_a_new_certificate_serves_new_connections(site, lab, authority, stranger):
    pair = authority.issue("/CN=gateway")
    gateway, address = secure(lab, site, tls_table(pair))
    old, new = (Credentials(ca=each.certificate) for each in (authority, stranger))
    clients = [lab.client(address, transport, credentials=old) for transport in TRANSPORTS]
    assert [client.infer("affine", ROW).code for client in clients] == ["OK"] * 3

    # Half a renewal: the certificate no longer fits the key.
    renewed = stranger.issue("/CN=gateway")
    copy(KeyPair(renewed.certificate, pair.key), pair)
    wait_until(lambda: gateway.metric("tidegate_config_reloads_total", result="failed"), "a fault")
    assert verdicts(address, old) == {"OK"}

    copy(renewed, pair)
    wait_until(lambda: verdicts(address, new) == {"OK"}, "the new certificate")
    assert verdicts(address, old) == {CUT_OFF}
    assert [client.infer("affine", ROW).code for client in clients] == ["OK"] * 3


def test_new_cas_and_revocations_in_a_folder_take_effect(site, lab, authority, stranger):
    cas = authority.install(lab.path("certificates"), revoked=[])
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=cas)
    _, address = secure(lab, site, tls, tenants=EVERYONE)
    ada, bo, guest = (
        Credentials(None, authority.certificate, issuer.issue("/CN=user"))
        for issuer in (authority, authority, stranger)
    )
    assert verdicts(address, ada) == {"OK"}
    assert verdicts(address, guest) <= {REFUSED, CUT_OFF}

    stranger.install(cas)
    wait_until(lambda: verdicts(address, guest) == {"OK"}, "the new CA")
    authority.install(cas, revoked=[ada.pair])
    wait_until(lambda: verdicts(address, ada) <= {REFUSED, CUT_OFF}, "the revocation")
    assert verdicts(address, bo) == {"OK"}


def test_an_open_connection_is_refused_once_its_certificate_expires(site, lab, authority):
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=authority.certificate)
    _, address = secure(lab, site, tls, tenants=EVERYONE)
    brief = Credentials(
        None, authority.certificate, authority.issue("/CN=ada", timedelta(seconds=4))
    )
    clients = [lab.client(address, transport, credentials=brief) for transport in TRANSPORTS]
    assert [client.infer("affine", ROW).code for client in clients] == ["OK"] * 3
    wait_until(lambda: clients[0].infer("affine", ROW).code != "OK", "the expiry")
    assert [client.infer("affine", ROW).code for client in clients] == [REFUSED] * 3


def triton_with_tls(lab, authority, *flags):
    pair = authority.issue("/CN=triton")
    own = [f"--grpc-server-cert={pair.certificate}", f"--grpc-server-key={pair.key}"]
    return lab.triton(models.affine(), flags=["--grpc-use-ssl=1", *own, *flags])


def pool_with(server, **tls):
    return one_pool(server.address, tls={"plain_http": True, **tls})


def assert_stays_down(gateway, server):
    def warned():
        return any("WARN" in x and server.address.grpc in x for x in gateway.log().splitlines())

    gateway.wait_for(warned, "a warning about the server")
    assert Admin(gateway).backend_states() == {server.address.grpc: "down"}


def test_tls_to_triton_checks_its_ca_and_name(lab, authority, stranger):
    server, ca = triton_with_tls(lab, authority), authority.certificate
    for tls in ({"ca": ca}, {"ca": ca, "server_name": SERVER_NAME}):
        gateway = lab.gateway(pool_with(server, **tls))
        assert verdicts(gateway.address, Credentials()) == {"OK"}
        assert gateway.metric("nv_inference_request_success") > 0
    for tls in ({"ca": stranger.certificate}, {"ca": ca, "server_name": "other.example.org"}):
        assert_stays_down(lab.gateway(pool_with(server, **tls), ready=False), server)


def test_mutual_tls_to_triton_follows_the_gateways_certificate(lab, authority, stranger):
    ca, own = authority.certificate, stranger.issue("/CN=gateway")
    server = triton_with_tls(lab, authority, "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={ca}")
    gateway = lab.gateway(pool_with(server, **tls_table(own, ca=ca)), ready=False)
    assert_stays_down(gateway, server)
    copy(authority.issue("/CN=gateway"), own)
    gateway.await_ready()
    assert verdicts(gateway.address, Credentials()) == {"OK"}


def test_a_pool_with_tls_does_not_fall_back_to_plain_text(site, lab, authority):
    gateway = lab.gateway(pool_with(site.first, ca=authority.certificate), ready=False)
    assert_stays_down(gateway, site.first)

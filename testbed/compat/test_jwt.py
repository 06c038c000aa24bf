"""Which JWTs are accepted, and how the issuer's keys are followed."""

import base64
import hmac
import json
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from harness import files
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.credentials import Credentials
from harness.issuer import (
    AUDIENCE,
    GENERATORS,
    KeyServer,
    SigningKey,
    claims,
    issuer_table,
    publish,
)
from harness.pki import Authority
from harness.waiting import wait_until
from tenancy import REFUSED, attempt, identity, operated

OTHER_ISSUER = "https://partner.example.org"
USERS = {"users": {"jwt": {"issuer": "campus"}}}


@pytest.fixture(scope="module")
def campus(site, module_lab):
    keys, partner = {algorithm: SigningKey(algorithm) for algorithm in GENERATORS}, SigningKey()
    issuers = {
        "campus": issuer_table(publish(module_lab.path("jwks"), *keys.values())),
        "partner": issuer_table(publish(module_lab.path("jwks"), partner), issuer=OTHER_ISSUER),
    }
    tenants = {**USERS, "guests": {"jwt": {"issuer": "partner"}}}
    gateway, admin = operated(module_lab, site.first, issuers=issuers, tenants=tenants)

    def who(credentials):
        """The same on every transport."""
        (answer,) = {identity(admin, gateway.address, each, credentials) for each in TRANSPORTS}
        return answer

    return SimpleNamespace(who=who, keys=keys, partner=partner)


def encoded(part):
    data = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


@pytest.mark.parametrize("algorithm", GENERATORS)
def test_only_the_issuers_signature_counts(campus, algorithm):
    key = campus.keys[algorithm]
    assert campus.who(key.sign("ada")) == "users"
    assert campus.who(SigningKey(algorithm, key.id).sign("ada")) == REFUSED
    header, _, signature = key.sign("ada").token.split(".")
    assert campus.who(Credentials(f"{header}.{encoded(claims('bo'))}.{signature}")) == REFUSED


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"aud": ["storage", AUDIENCE]}, "users"),
        ({"aud": "storage"}, REFUSED),
        ({"aud": None}, REFUSED),
        ({"iss": "https://elsewhere.example.org"}, REFUSED),
        ({"iss": OTHER_ISSUER}, REFUSED),
        ({"iss": None}, REFUSED),
        ({"exp": None}, REFUSED),
        ({"exp": "never"}, REFUSED),
        ({"sub": None}, REFUSED),
        ({"nbf": 4_000_000_000}, REFUSED),
    ],
    ids=str,
)
def test_claims(campus, changes, expected):
    assert campus.who(campus.keys["ES256"].sign("ada", **changes)) == expected


def test_clocks_may_differ_a_little(campus):
    key, now = campus.keys["ES256"], int(time.time())
    assert campus.who(key.sign("ada", exp=now - 1, nbf=now + 10)) == "users"
    assert campus.who(key.sign("ada", exp=now - 40)) == REFUSED


def test_an_issuer_speaks_only_for_its_own_tenants(campus):
    assert campus.who(campus.partner.sign("ada", iss=OTHER_ISSUER)) == "guests"
    assert campus.who(campus.partner.sign("ada")) == REFUSED


@pytest.mark.parametrize("algorithm", ["none", "None", "HS256"])
def test_a_token_that_anyone_could_make_is_refused(campus, algorithm):
    key = campus.keys["RS256"]
    text = f"{encoded({'alg': algorithm, 'kid': key.id})}.{encoded(claims('ada'))}"
    public = key.public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    signature = hmac.digest(public, text.encode(), "sha256") if algorithm == "HS256" else b""
    assert campus.who(Credentials(f"{text}.{encoded(signature)}")) == REFUSED


def test_a_key_file_is_followed_unless_it_is_broken(site, lab):
    old, new = SigningKey("RS256"), SigningKey()
    jwks = publish(lab.path("jwks"), old)
    gateway = lab.front(site.first, issuers={"campus": issuer_table(jwks)}, tenants=USERS)
    # The same tokens throughout, so that a remembered verdict would show.
    tokens = old.sign("ada"), new.sign("ada")

    def verdicts():
        return [attempt(gateway.address, "grpc", token) for token in tokens]

    assert verdicts() == ["OK", REFUSED]
    publish(jwks, new)
    wait_until(lambda: verdicts() == [REFUSED, "OK"], "the new key set")
    files.replace(jwks, '{"keys": [')
    Admin(gateway).await_warning("credentials", jwks.name)
    assert verdicts() == [REFUSED, "OK"]


def by_url(site, lab, key, tls=None, **settings):
    jwks = publish(lab.path("jwks"), key)
    server = lab.enter_context(KeyServer(jwks, tls))
    issuers = {"campus": issuer_table(server.url, **settings)}
    return lab.front(site.first, issuers=issuers, tenants=USERS).address, jwks, server


def test_a_rotation_at_a_url_fails_no_request(site, lab):
    old = SigningKey()
    address, jwks, _ = by_url(site, lab, old)
    token = old.sign("ada")
    assert attempt(address, "grpc", token) == "OK"
    for transport in TRANSPORTS:
        publish(jwks, new := SigningKey())
        assert attempt(address, transport, new.sign("ada")) == "OK"
    assert attempt(address, "grpc", token) == REFUSED


def test_unknown_key_ids_do_not_flood_the_issuer(site, lab):
    start = time.monotonic()
    address, _, server = by_url(site, lab, SigningKey())
    calls = [lab.background(attempt, address, "http", SigningKey().sign("eve")) for _ in range(30)]
    assert {call.result() for call in calls} == {REFUSED}
    assert 1 <= len(server.statuses) <= 2 + (time.monotonic() - start)


def test_keys_outlast_an_outage_and_are_then_refreshed(site, lab):
    key = SigningKey()
    address, jwks, server = by_url(site, lab, key, refresh="1s")
    token = key.sign("ada")
    assert attempt(address, "grpc", token) == "OK"
    jwks.unlink()
    wait_until(lambda: 503 in server.statuses, "a refresh to fail")
    assert attempt(address, "grpc", token) == "OK"
    publish(jwks, SigningKey())
    wait_until(lambda: attempt(address, "grpc", token) == REFUSED, "the key's withdrawal")


def test_keys_come_only_from_a_trusted_https_server(site, lab, authority):
    key, stranger = SigningKey(), Authority(lab.path("ca"), "/CN=Another CA")
    for signer, expected in ((authority, "OK"), (stranger, REFUSED)):
        address, *_ = by_url(site, lab, key, signer.issue("/CN=login"), ca=authority.certificate)
        assert attempt(address, "grpc", key.sign("ada")) == expected

"""Taking access away always works, and replacing a file of credentials fails no request."""

import itertools
import json
import os
import shutil
from contextlib import ExitStack

import pytest

from harness import files
from harness.admin import Admin
from harness.client import TRANSPORTS
from harness.credentials import Credentials
from harness.gateway import check, one_pool
from harness.issuer import KeyServer, SigningKey, issuer_table, publish
from harness.load import CheckedLoad
from harness.pki import Authority
from harness.waiting import wait_until
from support import ROW, row_sum
from tenancy import (
    CUT_OFF,
    OTHER,
    REFUSED,
    SCAN,
    attempt,
    bearer,
    endpoints,
    reload,
    tls_table,
    with_tokens,
)

USERS = {"users": {"jwt": {"issuer": "campus"}}}
EVERYONE = {"everyone": {"certificates": ["*"]}}
CUT_SHORT = {"jwks": '{"keys": [', "pem": "-----BEGIN CERTIFICATE-----\nMIIB"}


def empty(path):
    path.write_text("")


def delete(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def spoil(path):
    """The token stays, beside a line that is none."""
    path.write_text(f"{SCAN.token}\nsha256:too-short\n")


def clear_folder(path):
    for entry in path.iterdir():
        entry.unlink()


def list_no_keys(path):
    publish(path)


class Caller:
    """Holds a connection open on each transport, on which it has been served."""

    def __init__(self, lab, address, credentials):
        self._address, self.credentials = address, credentials
        self._open = [lab.client(address, each, credentials=credentials) for each in TRANSPORTS]
        self.assert_served()

    def _anew(self):
        return {attempt(self._address, each, self.credentials) for each in TRANSPORTS}

    def _again(self):
        return {client.infer("affine", ROW).code for client in self._open}

    def assert_served(self):
        assert self._anew() == self._again() == {"OK"}

    def is_refused(self):
        return self._anew() <= {REFUSED, CUT_OFF}

    def await_refusal(self):
        wait_until(self.is_refused, "new connections to be refused")
        assert self._again() == {REFUSED}

    def await_return(self):
        wait_until(lambda: self._anew() == {"OK"}, "new connections to be served")


def with_token_file(site, tokens, **others):
    tenants = {"scan": {"token_files": [tokens]}, **with_tokens(other={}, **others)}
    return {**one_pool(site.first.address), "tenants": tenants}


@pytest.mark.parametrize("harm", [empty, delete, spoil])
def test_a_harmed_token_file_grants_nothing_and_blocks_nothing(site, lab, harm):
    tokens = files.replace(lab.path("scan.tokens"), SCAN.token)
    gateway = lab.gateway(with_token_file(site, tokens))
    admin = Admin(gateway)
    scan, other = (Caller(lab, gateway.address, each) for each in (SCAN, OTHER))

    harm(tokens)
    scan.await_refusal()
    other.assert_served()
    assert admin.await_warning("credentials", tokens.name) in admin.output("status")

    gateway.configure(with_token_file(site, tokens, late={}))
    wait_until(lambda: attempt(gateway.address, "grpc", bearer("late")) == "OK", "the reload")
    assert admin.metric("tidegate_warnings", kind="reload") == 0
    assert attempt(gateway.address, "grpc", SCAN) == REFUSED
    assert SCAN.token not in gateway.log() + str(admin.status())

    files.replace(tokens, SCAN.token)
    scan.await_return()
    admin.await_no_warning()


@pytest.mark.parametrize("harm", [empty, delete, spoil])
def test_serve_starts_with_a_harmed_token_file_but_check_fails(site, lab, harm):
    harm(tokens := files.replace(lab.path("scan.tokens"), SCAN.token))
    gateway = lab.gateway(with_token_file(site, tokens))
    Admin(gateway).await_warning("credentials", tokens.name)
    assert [attempt(gateway.address, "grpc", each) for each in (SCAN, OTHER)] == [REFUSED, "OK"]
    result = check(gateway.config_file)
    assert result.returncode == 1
    assert tokens.name in result.stderr


def test_the_last_token_files_loss_lets_no_stranger_in(site, lab):
    tokens = files.replace(lab.path("scan.tokens"), SCAN.token)
    gateway = lab.front(site.first, tenants={"scan": {"token_files": [tokens]}})
    scan = Caller(lab, gateway.address, SCAN)
    delete(tokens)
    scan.await_refusal()
    assert attempt(gateway.address, "grpc") == REFUSED
    assert attempt(gateway.address, "http", Credentials("")) == REFUSED


def test_a_tenants_other_token_files_still_count(site, lab):
    paths = [files.replace(lab.path("tokens"), each.token) for each in (SCAN, OTHER)]
    gateway = lab.front(site.first, tenants={"scan": {"token_files": paths}})
    first, second = (Caller(lab, gateway.address, each) for each in (SCAN, OTHER))
    delete(paths[0])
    first.await_refusal()
    second.assert_served()


def test_a_token_is_withdrawn_while_the_configuration_has_a_mistake(site, lab):
    tokens = files.replace(lab.path("scan.tokens"), f"{SCAN.token}\n{bearer('kept').token}\n")
    gateway = lab.gateway(with_token_file(site, tokens))
    scan, kept = (Caller(lab, gateway.address, each) for each in (SCAN, bearer("kept")))
    gateway.configure(b"[pools")
    wait_until(lambda: gateway.metric("tidegate_config_reloads_total", result="failed"), "a fault")

    files.replace(tokens, bearer("kept").token)
    scan.await_refusal()
    kept.assert_served()
    delete(tokens)
    kept.await_refusal()
    Admin(gateway).await_warning("credentials", tokens.name)
    Admin(gateway).await_warning("reload", "tidegate.toml")


def trusting(site, lab, authority, cas, **keys):
    """A gateway that takes client certificates from `cas`, and a caller with one of `authority`."""
    tls = tls_table(authority.issue("/CN=gateway"), client_cas=cas, **keys)
    gateway = lab.front(site.first, endpoints=endpoints(secure={"tls": tls}), tenants=EVERYONE)
    credentials = Credentials(None, authority.certificate, authority.issue("/CN=ada"))
    return Admin(gateway), Caller(lab, gateway.endpoints["secure"], credentials)


@pytest.mark.parametrize("harm", [empty, delete])
@pytest.mark.parametrize("required", [False, True], ids=["optional", "required"])
def test_an_emptied_file_of_cas_grants_nothing(site, lab, authority, harm, required):
    cas = files.replace(lab.path("cas.pem"), authority.certificate.read_bytes())
    admin, ada = trusting(site, lab, authority, cas, require_client_certificate=required)
    harm(cas)
    ada.await_refusal()
    admin.await_warning("credentials", cas.name)
    files.replace(cas, authority.certificate.read_bytes())
    ada.await_return()
    admin.await_no_warning()


@pytest.mark.parametrize("harm", [clear_folder, delete])
def test_an_emptied_folder_of_cas_grants_nothing(site, lab, authority, harm):
    cas = authority.install(lab.path("certificates"))
    admin, ada = trusting(site, lab, authority, cas)
    harm(cas)
    ada.await_refusal()
    admin.await_warning("credentials", cas.name)
    authority.install(cas)
    ada.await_return()
    admin.await_no_warning()


def test_a_ca_that_is_replaced_loses_its_open_connections(site, lab, authority):
    cas = files.replace(lab.path("cas.pem"), authority.certificate.read_bytes())
    _, ada = trusting(site, lab, authority, cas)
    files.replace(cas, Authority(lab.path("ca"), "/CN=Another CA").certificate.read_bytes())
    ada.await_refusal()


@pytest.mark.parametrize("contents", [CUT_SHORT["pem"], "<html>"], ids=["cut-short", "other"])
def test_cas_that_only_fail_to_parse_stay(site, lab, authority, contents):
    cas = files.replace(lab.path("cas.pem"), authority.certificate.read_bytes())
    admin, ada = trusting(site, lab, authority, cas)
    files.replace(cas, contents)
    admin.await_warning("credentials", cas.name)
    ada.assert_served()
    empty(cas)
    ada.await_refusal()


def with_issuer(site, jwks, **settings):
    issuers = {"campus": issuer_table(jwks, **settings)}
    return {**one_pool(site.first.address), "issuers": issuers, "tenants": USERS}


@pytest.mark.parametrize("harm", [empty, delete, list_no_keys])
def test_an_emptied_key_file_grants_nothing(site, lab, harm):
    jwks = publish(lab.path("jwks"), key := SigningKey())
    gateway = lab.gateway(with_issuer(site, jwks))
    admin, ada = Admin(gateway), Caller(lab, gateway.address, key.sign("ada"))
    harm(jwks)
    ada.await_refusal()
    admin.await_warning("credentials", jwks.name)
    publish(jwks, key)
    ada.await_return()
    admin.await_no_warning()


def test_keys_that_only_fail_to_parse_stay_through_reloads(site, lab):
    jwks = publish(lab.path("jwks"), key := SigningKey())
    gateway = lab.gateway(with_issuer(site, jwks))
    admin, ada = Admin(gateway), Caller(lab, gateway.address, key.sign("ada"))
    files.replace(jwks, CUT_SHORT["jwks"])
    admin.await_warning("credentials", jwks.name)
    reload(gateway, {**with_issuer(site, jwks), "scheduling": {"tries": 2}})
    ada.assert_served()

    # Keys that were withdrawn are no good copy to go back to.
    empty(jwks)
    ada.await_refusal()
    before = admin.await_warning("credentials", jwks.name)
    files.replace(jwks, CUT_SHORT["jwks"])
    wait_until(lambda: before not in admin.status()["warnings"], "the file to be read again")
    assert attempt(gateway.address, "grpc", key.sign("ada")) == REFUSED


@pytest.mark.parametrize(("harm", "status"), [(list_no_keys, 200), (delete, 404), (delete, 410)])
def test_a_url_that_has_no_keys_grants_nothing(site, lab, harm, status):
    jwks = publish(lab.path("jwks"), key := SigningKey())
    url = lab.enter_context(KeyServer(jwks, missing=status)).url
    gateway = lab.gateway(with_issuer(site, url, refresh="1s"))
    admin, ada = Admin(gateway), Caller(lab, gateway.address, key.sign("ada"))
    harm(jwks)
    ada.await_refusal()
    admin.await_warning("credentials", url)
    publish(jwks, key)
    ada.await_return()
    admin.await_no_warning()


@pytest.mark.parametrize("fault", ["unreadable", "outage"])
def test_a_url_that_only_fails_keeps_its_keys(site, lab, fault):
    jwks = publish(lab.path("jwks"), key := SigningKey())
    url = lab.enter_context(KeyServer(jwks)).url
    gateway = lab.gateway(with_issuer(site, url, refresh="1s"))
    admin, ada = Admin(gateway), Caller(lab, gateway.address, key.sign("ada"))
    if fault == "outage":
        delete(jwks)
    else:
        files.replace(jwks, CUT_SHORT["jwks"])
    admin.await_warning("credentials", url)
    ada.assert_served()
    publish(jwks, key)
    admin.await_no_warning()


def rename_into(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        files.replace(folder / name, content)


@pytest.mark.parametrize("write", [rename_into, files.project])
def test_replacing_the_files_fails_no_request(site, lab, authority, write):
    secret, cas, key, ca = lab.path("secret"), lab.path("cas"), SigningKey(), authority.certificate

    def renew(number):
        """Keeps all that is in use, and adds a token by which to tell that it was read."""
        tokens = f"{SCAN.token}\n{bearer(number).token}\n"
        jwks = json.dumps({"keys": [key.jwk(), SigningKey().jwk()]})
        write(cas, {"ca.pem": ca.read_bytes()})
        write(secret, {"jwks": jwks, "tokens": tokens})

    renew(0)
    gateway = lab.front(
        site.first,
        endpoints=endpoints(secure={"tls": tls_table(authority.issue("/CN=gate"), client_cas=cas)}),
        issuers={"campus": issuer_table(secret / "jwks")},
        tenants={"scan": {"token_files": [secret / "tokens"]}, **USERS, **EVERYONE},
    )
    address, numbers = gateway.endpoints["secure"], itertools.count(1)
    callers = [
        Credentials(SCAN.token, ca),
        Credentials(key.sign("ada").token, ca),
        Credentials(None, ca, authority.issue("/CN=ada")),
    ]
    with ExitStack() as stack:
        loads = [
            stack.enter_context(CheckedLoad(address, "sleeper", row_sum, 3, credentials))
            for credentials in callers
        ]
        for _ in range(3):
            # Changes in quick succession, so that some meet a reading half-way.
            for number in itertools.islice(numbers, 30):
                renew(number)
                assert attempt(address, "http", callers[number % 3]) == "OK"
            added = bearer(number)
            wait_until(lambda x=added: attempt(gateway.address, "http", x) == "OK", "the new token")
            for load in loads:
                load.advance(10)
    assert [load.failures for load in loads] == [[], [], []]
    assert Admin(gateway).status()["warnings"] == []


@pytest.mark.parametrize("harm", [empty, delete])
def test_harming_a_revocation_list_lets_nobody_back_in(site, lab, authority, harm):
    cas = authority.install(lab.path("certificates"))
    admin, ada = trusting(site, lab, authority, cas)
    authority.install(cas, revoked=[ada.credentials.pair])
    ada.await_refusal()
    harm(next(cas.glob("*.r0")))
    admin.await_warning("credentials", "revocation list is gone")
    ada.await_refusal()


def test_a_file_that_never_rests_holds_up_no_withdrawal(site, lab, authority):
    cas = authority.install(lab.path("certificates"))
    _, ada = trusting(site, lab, authority, cas)
    clear_folder(cas)

    def is_refused():
        with (cas / "log").open("a") as log:
            log.write("fetched\n")
        return ada.is_refused()

    wait_until(is_refused, "the withdrawal")


def test_a_trace_that_cannot_be_opened_holds_up_no_withdrawal(site, lab):
    gateway = lab.front(site.first, tenants=with_tokens(scan={}, other={}))
    scan = Caller(lab, gateway.address, SCAN)
    os.mkfifo(pipe := lab.path("trace"))
    tables = {"tenants": with_tokens(other={}), "trace": {"file": pipe}}
    gateway.configure({**one_pool(site.first.address), **tables})
    scan.await_refusal()


@pytest.mark.parametrize("harm", [empty, delete])
def test_an_emptied_ca_of_a_pool_blocks_no_reload(site, lab, authority, harm):
    ca = files.replace(lab.path("ca.pem"), authority.certificate.read_bytes())
    pools = {**one_pool(site.first.address)["pools"], "far": {"tls": {"ca": ca}, "file": "hosts"}}
    gateway = lab.gateway({"pools": pools, "tenants": with_tokens(scan={}, other={})})
    scan = Caller(lab, gateway.address, SCAN)
    harm(ca)
    Admin(gateway).await_warning("credentials", ca.name)
    gateway.configure({"pools": pools, "tenants": with_tokens(other={})})
    scan.await_refusal()


def test_a_token_in_the_wrong_place_is_in_no_warning(site, lab):
    gateway = lab.front(site.first)
    gateway.configure({**one_pool(site.first.address), "tenants": {"scan": SCAN.token}})
    assert SCAN.token not in Admin(gateway).await_warning("reload", "tidegate.toml") + gateway.log()

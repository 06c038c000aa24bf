"""Who may join a pool, and what becomes of all others."""

import contextlib
import socket

import pytest

from harness import files, models
from harness.address import free_address, split
from harness.gateway import check, to_toml
from harness.joined import TOKEN, await_holders, await_serving, joinable, open_gateway, start_node
from harness.pki import Authority
from harness.waiting import PATIENCE, wait_until
from support import ROW
from tenancy import SCAN, tls_table, with_tokens

OTHER_TOKEN = "other-pools-token-61b8e0"
SUBJECT = "/DC=org/OU=nodes/CN=gpu7"
OPENING = b"tidegate-join/1\n"


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(models.affine())


def with_tls(authority, **admission):
    config = joinable(certificates=["/DC=org/OU=nodes/*"], **admission)
    own = authority.issue("/CN=gateway")
    config["join"]["tls"] = tls_table(own, client_cas=authority.certificate)
    return config


@pytest.fixture(scope="module")
def guarded(module_lab, authority):
    """No test's node is let in."""
    config = {**with_tls(authority), "tenants": with_tokens(scan={})}
    config["pools"]["other"] = {"join": {"tokens": [OTHER_TOKEN]}}
    return open_gateway(module_lab, config)


def showing(pair):
    return ["--certificate", pair.certificate, "--key", pair.key]


def assert_refused(node, gateway, reason, token=TOKEN):
    assert node.wait() == 1
    assert reason in node.log().splitlines()[-1]
    assert token not in node.log() + node.output() + gateway.log()


@pytest.mark.parametrize("credential", ["token", "certificate"])
def test_a_node_joins_over_tls(server, authority, lab, credential):
    gateway = open_gateway(lab, with_tls(authority))
    token, flags = (TOKEN, []) if credential == "token" else ("", showing(authority.issue(SUBJECT)))
    start_node(lab, gateway, server, "--ca", authority.certificate, *flags, token=token, tls=True)
    await_holders(gateway, "affine", 1)
    assert lab.client(gateway.address, "grpc").infer("affine", ROW).output == [3, 5, 7, 9]


@pytest.mark.parametrize(
    ("pool", "token"),
    [("batch", "wrong-52c1d9"), ("batch", OTHER_TOKEN), ("batch", SCAN.token), ("absent", TOKEN)],
    ids=["wrong", "other-pools", "tenants", "no-such-pool"],
)
def test_a_token_admits_to_its_own_pool_only(server, guarded, authority, lab, pool, token):
    flags = ["--ca", authority.certificate]
    node = start_node(lab, guarded, server, *flags, pool=pool, token=token, tls=True)
    assert_refused(node, guarded, "no pool of that name that admits its token", token)
    assert "a node has joined" not in guarded.log()


@pytest.mark.parametrize("flaw", ["subject", "issuer"])
def test_other_certificates_are_refused(server, guarded, authority, lab, flaw):
    pair, reason = authority.issue("/DC=org/OU=users/CN=Ann"), "CN=Ann"
    if flaw == "issuer":
        pair, reason = Authority(lab.path("ca"), "/CN=Other").issue(SUBJECT), guarded.join_address
    flags = ["--ca", authority.certificate, *showing(pair)]
    assert_refused(start_node(lab, guarded, server, *flags, token="", tls=True), guarded, reason)
    assert "a node has joined" not in guarded.log()


def test_a_node_does_not_trust_a_gateway_of_another_ca(server, guarded, lab):
    flags = ["--ca", Authority(lab.path("ca"), "/CN=Other").certificate]
    assert_refused(start_node(lab, guarded, server, *flags, tls=True), guarded, "certificate")


@pytest.mark.parametrize("side", ["gateway", "node"])
def test_tls_on_one_side_only_is_named(server, guarded, authority, lab, side):
    if side == "gateway":
        gateway, node = guarded, start_node(lab, guarded, server)
    else:
        gateway = open_gateway(lab)
        node = start_node(lab, gateway, server, "--ca", authority.certificate, tls=True)
    assert_refused(node, gateway, "TLS")


@pytest.mark.parametrize("how", ["file", "configuration", "revocation"])
def test_withdrawal_removes_the_credentials_nodes_only(server, authority, lab, how):
    token, pair, cas = "short-lived-77ac03", authority.issue(SUBJECT), lab.path("cas")
    listed = files.replace(lab.path("tokens"), token if how == "file" else "unused-1f0c")
    tokens = [TOKEN, token] if how == "configuration" else [TOKEN]
    config = with_tls(authority, tokens=tokens, token_files=[listed])
    config["join"]["tls"]["client_cas"] = authority.install(cas)
    gateway, trust = open_gateway(lab, config), ["--ca", authority.certificate]
    stays = start_node(lab, gateway, server, *trust, tls=True)
    shown, flags = ("", showing(pair)) if how == "revocation" else (token, [])
    goes = start_node(lab, gateway, server, *trust, *flags, token=shown, tls=True)
    await_serving(gateway, stays, goes)

    if how == "file":
        files.replace(listed, "")
    elif how == "revocation":
        authority.install(cas, revoked=[pair])
    else:
        config["pools"]["batch"]["join"]["tokens"] = [TOKEN]
        gateway.configure(config)
    await_serving(gateway, stays)
    assert_refused(goes, gateway, gateway.join_address, token)
    assert stays.log().count("the node has joined") == 1


def is_closed_within(connection, seconds):
    connection.settimeout(seconds)
    try:
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(4096):
                pass
    except TimeoutError:
        return False
    return True


def test_strangers_are_cut_off_and_keep_no_node_out(server, lab):
    gateway = open_gateway(lab)

    def connect(data):
        connection = lab.enter_context(socket.create_connection(split(gateway.join_address)))
        connection.sendall(data)
        return connection

    silent = [connect(data) for data in [b"", OPENING[:5], OPENING + b"\x10\x00abc"] * 50]
    for data in [b"GET / HTTP/1.1\r\n\r\n", OPENING + b"\xff\xff", OPENING + b"\0\2\xff\xff"]:
        assert is_closed_within(connect(data), 8), data
    await_serving(gateway, node := start_node(lab, gateway, server))
    assert all(is_closed_within(connection, PATIENCE) for connection in silent)
    wait_until(lambda: gateway.has_model("affine"), "the node's model")
    assert node.log().count("the node has joined") == 1, "the time limit is for strangers only"


def mistakes():
    taken, pools = free_address(), joinable()["pools"]
    endpoints = {"main": {"http": taken.http, "grpc": taken.grpc, "metrics": taken.metrics}}
    return [
        ({"pools": pools}, "add a [join] table"),
        (joinable(certificates=["/CN=*"]), "client_cas"),
        (joinable(tokens=TOKEN), "tokens"),
        (joinable(token=[TOKEN]), "did you mean `tokens`"),
        (joinable("nowhere"), "nowhere"),
        ({**joinable(), "join": {}}, "listen"),
        ({**joinable(taken.grpc), "endpoints": endpoints}, "the join port"),
    ]


def test_check_names_mistakes_and_quotes_no_token(lab):
    assert check(files.replace(lab.path("good.toml"), to_toml(joinable()))).returncode == 0
    for config, words in mistakes():
        result = check(files.replace(lab.path("bad.toml"), to_toml(config)))
        assert result.returncode != 0, config
        assert words in result.stderr, config
        assert TOKEN not in result.stdout + result.stderr

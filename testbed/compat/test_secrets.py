"""Credentials can be withdrawn, and show up nowhere."""

import time

import pytest

from harness import files
from harness.admin import ADMIN_TOKEN, WITH_ADMIN_TOKEN, Admin
from harness.client import TRANSPORTS
from harness.credentials import Credentials
from harness.gateway import check, one_pool
from harness.issuer import SigningKey, issuer_table, publish
from harness.messages import grpc_request, json_request, texts
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW
from tenancy import REFUSED, attempt, bearer, hashed, reload, templated, with_tokens

SECRET = "s3cr3t-9d41c07be2"
WORD = texts("word")


def open_stream(lab, gateway, credentials):
    stream = lab.client(gateway.address, "stream", credentials=credentials)
    assert stream.infer("affine", ROW).code == "OK"
    return stream


def test_a_stream_ends_when_its_token_leaves_the_file(site, lab):
    kept, withdrawn = bearer("kept"), bearer("withdrawn")
    tokens = files.replace(lab.path("tokens"), f"{kept.token}\n{withdrawn.token}\n")
    gateway = lab.front(site.first, tenants={"ada": {"token_files": [tokens]}})
    streams = [open_stream(lab, gateway, credentials) for credentials in (kept, withdrawn)]
    files.replace(tokens, kept.token)
    wait_until(lambda: attempt(gateway.address, "http", withdrawn) == REFUSED, "the withdrawal")
    assert [stream.infer("affine", ROW).code for stream in streams] == ["OK", REFUSED]


def test_a_stream_follows_a_reload(site, lab):
    gateway = lab.front(site.first, tenants=with_tokens(ada={}, bo={}))
    ada, bo = (open_stream(lab, gateway, bearer(name)) for name in ("ada", "bo"))
    tenants = with_tokens(ada={"models": ["sleeper"]})
    reload(gateway, {**one_pool(site.first.address), "tenants": tenants})
    assert "unknown model" in ada.infer("affine", ROW).text
    assert bo.infer("affine", ROW).code == REFUSED


def test_a_stream_ends_when_its_jwt_expires(site, lab):
    gateway, _, key = templated(lab, site.first)
    # It lives on the last seconds of the 30 that clocks may differ by.
    token = key.sign("ada", exp=int(time.time()) - 27)
    stream = open_stream(lab, gateway, token)
    wait_until(lambda: attempt(gateway.address, "http", token) == REFUSED, "the expiry")
    assert stream.infer("affine", ROW).code == REFUSED


def test_credentials_reach_no_server_and_no_output(witness, lab):
    key, trace, state = SigningKey(), lab.path("trace"), lab.path("state")
    config = {
        **one_pool(witness.address),
        "admin": {"state": state},
        "trace": {"file": trace},
        "issuers": {"campus": issuer_table(publish(lab.path("jwks"), key))},
        "tenants": {
            "plain": {"tokens": [bearer("plain").token]},
            "hashed": {"tokens": [hashed(bearer("hashed").token)]},
            "filed": {"token_files": [files.replace(lab.path("tokens"), bearer("filed").token)]},
            "users": {"jwt": {"issuer": "campus"}, "per_subject": True},
        },
    }
    gateway = lab.gateway(config, ["--log-level=debug"], env=WITH_ADMIN_TOKEN)
    good = [bearer("plain"), bearer("hashed"), bearer("filed"), key.sign("ada")]
    bad = [bearer("wrong"), key.sign("ada", exp=1), SigningKey().sign("eve")]

    shown, marker = [], {"x-marker": "passed-on"}
    for credentials in good:
        rpc = lab.rpc(gateway.address, credentials)
        rpc.headers += tuple(marker.items())
        request, path = grpc_request("witness", WORD), "/v2/models/witness/infer"
        http = fetch(gateway.address.http, "POST", path, json_request(WORD), marker, credentials)
        at_server = [str(rpc.infer(request)), str(rpc.stream([request])), http.body.decode()]
        assert all("passed-on" in text for text in at_server)
        shown += at_server
    for credentials in bad:
        for transport in TRANSPORTS:
            client = lab.client(gateway.address, transport, credentials=credentials)
            answer = client.infer("witness", WORD)
            assert answer.code == REFUSED
            shown.append(answer.text)

    admin = Admin(gateway)
    admin.change("plain", weight=2)
    shown.append(Admin(gateway, bad[0]).run("tenant", "reset", "plain").stderr)
    for command in ("status", "status --json", "tenant list", "tenant list --json", "usage"):
        shown.append(admin.output(*command.split()))
    for port in (gateway.admin_address, gateway.address.metrics):
        shown.append(fetch(port, "GET", "/metrics").body.decode())
    wait_until(lambda: trace.read_text().count("\n") >= 3 * len(good), "the trace")
    shown += [trace.read_text(), state.read_text(), gateway.log(), gateway.output()]
    shown.append(check(gateway.config_file).stdout)

    tokens = [ADMIN_TOKEN, *(credentials.token for credentials in good + bad)]
    secrets = [token[-24:] for token in tokens] + [hashed(token)[-24:] for token in tokens]
    assert [text for text in shown if any(secret in text for secret in secrets)] == []


@pytest.mark.parametrize(
    "mistake",
    [
        'tokens = ["SECRET]',
        "tokens = [SECRET]",
        'tokens = "SECRET"',
        'tokens = [["SECRET"]]',
        'token = "SECRET"',
        'tokens = ["sha256:SECRET"]',
        'tokens = [\n"SECRET" "SECRET",\n]',
        'tokens = ["SECRET"]\ntokens = ["SECRET"]',
        'tokens = ["SECRET"]\n[tenants.bo]\ntokens = ["SECRET"]',
        '[tenants]\nbo = { tokens = ["SECRET"], weight = -1 }',
        'token_files = ["bad.tokens"]',
    ],
)
def test_a_mistake_in_the_file_is_reported_without_its_token(site, tmp_path, mistake):
    (tmp_path / "bad.tokens").write_text(f"sha256:{SECRET}\n")
    pool = f'[pools.main]\nbackends = ["{site.first.address.grpc}"]\n'
    text = f"{pool}[tenants.ada]\n{mistake.replace('SECRET', SECRET)}\n"
    result = check(files.replace(tmp_path / "site.toml", text))
    assert result.returncode == 1
    assert ("bad.tokens:1" if "bad.tokens" in mistake else "site.toml:") in result.stderr
    assert SECRET not in result.stdout + result.stderr


def test_a_failed_reload_is_logged_without_its_token(site, lab):
    gateway = lab.front(site.first, tenants={"ada": {"tokens": [SECRET]}})
    gateway.configure({**one_pool(site.first.address), "tenants": {"ada": {"tokens": SECRET}}})
    gateway.wait_for(lambda: "tidegate.toml:" in gateway.log(), "the failed reload")
    assert SECRET not in gateway.log()
    assert attempt(gateway.address, "grpc", Credentials(SECRET)) == "OK"

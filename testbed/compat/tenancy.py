"""Steps that the tests of tenants share."""

import hashlib
import http.client
from collections import Counter

from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.client import Client
from harness.credentials import NOBODY, Credentials
from harness.gateway import ANY_PORTS, one_pool
from harness.issuer import SigningKey, issuer_table, publish
from harness.rpc import outcome
from harness.waiting import PATIENCE, wait_until
from support import ROW

REFUSED = "UNAUTHENTICATED"
# The connection failed, or its TLS handshake.
CUT_OFF = "cut off"


def bearer(tenant):
    return Credentials(f"token-of-{tenant}-5f3a9c1e7b")


SCAN, OTHER = bearer("scan"), bearer("other")


def hashed(token):
    return f"sha256:{hashlib.sha256(token.encode()).hexdigest()}"


def with_tokens(**tenants):
    """A `[tenants]` table in which each has the token that `bearer` gives."""
    return {name: {"tokens": [bearer(name).token], **keys} for name, keys in tenants.items()}


def endpoints(**others):
    """The first endpoint stays plain, for the harness's readiness checks."""
    return {name: {**ANY_PORTS, **keys} for name, keys in {"main": {}, **others}.items()}


def tls_table(pair, **keys):
    return {"certificate": pair.certificate, "key": pair.key, **keys}


def two_pools(site):
    return {
        "one": {"backends": [site.first.address.grpc]},
        "two": {"backends": [site.second.address.grpc]},
    }


def operated(lab, *servers, **tables):
    """A ready gateway that has the admin token, and its admin port."""
    config = {**one_pool(*(server.address for server in servers)), **tables}
    gateway = lab.gateway(config, env=WITH_ADMIN_TOKEN)
    return gateway, Admin(gateway)


def beside_another(lab, site, tables=None, **keys):
    """A gateway with the tenant `scan`, which has these keys, and the tenant `other`."""
    return operated(lab, site.first, tenants=with_tokens(scan=keys, other={}), **(tables or {}))


def await_scan(admin, **state):
    wait_until(lambda: state.items() <= admin.tenants()["scan"].items(), f"scan to have {state}")


def templated(lab, server, **keys):
    """As `operated`, with the JWT template `users`. Also returns the key that signs for it."""
    key = SigningKey()
    issuers = {"campus": issuer_table(publish(lab.path("jwks"), key))}
    tenants = {"users": {"jwt": {"issuer": "campus"}, "per_subject": True, **keys}}
    return *operated(lab, server, issuers=issuers, tenants=tenants), key


def reload(gateway, config):
    def reloads():
        return gateway.metric("tidegate_config_reloads_total", result="ok")

    before = reloads()
    gateway.configure(config)
    wait_until(lambda: reloads() > before, "the reload")


def attempt(address, transport, credentials=NOBODY):
    """One inference on a new connection. Returns its code, or CUT_OFF."""
    try:
        with Client(address, transport, credentials=credentials) as client:
            answer = client.infer("affine", ROW, "1")
    except (OSError, http.client.HTTPException):
        return CUT_OFF
    if answer.code == "OK":
        assert answer.output == [3, 5, 7, 9]
    return CUT_OFF if answer.code == "UNAVAILABLE" and transport != "http" else answer.code


def requests_by_tenant(admin):
    counts = Counter()
    for row in admin.usage():
        counts[row["tenant"]] += int(row["requests"])
    return counts


def identity(admin, address, transport, credentials=NOBODY):
    """The tenant that an inference is billed to, or else why it failed."""
    before = requests_by_tenant(admin)
    if (code := attempt(address, transport, credentials)) != "OK":
        return code
    (tenant,) = wait_until(lambda: requests_by_tenant(admin) - before, "the request's count")
    return tenant


def first_share(batches):
    """The first backlog's part of the rows that ran before either backlog was used up."""
    order = [pair for batch in batches for pair in zip(batch["ids"], batch["rows"], strict=True)]
    end = min({backlog: place for place, (backlog, _) in enumerate(order)}.values())
    rows = Counter()
    for backlog, count in order[: end + 1]:
        rows[backlog] += count
    return rows["0"] / rows.total()


def send_bytes(rpc, method, message):
    """Calls with a message that is already encoded. A stream's reply is its first message."""
    path = f"/inference.GRPCInferenceService/{method}"
    if method == "ModelStreamInfer":
        call, message = rpc.channel.stream_unary(path), iter([message])
    else:
        call = rpc.channel.unary_unary(path)
    return outcome(call.future(message, timeout=PATIENCE, metadata=rpc.headers))

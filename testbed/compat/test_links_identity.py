"""Who a link and its callers are, what nobody can forge, and gateways from before links."""

import json
import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from harness import files
from harness.address import free_address
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.client import TRANSPORTS
from harness.gateway import Gateway, check, one_pool, to_toml
from harness.messages import first_output, grpc_request, json_request, step, texts
from harness.programs import program
from harness.rpc import outcome
from harness.waiting import PATIENCE, wait_until
from harness.web import fetch
from linking import await_models, far_side, listening_at, near_side, started, token_file
from support import ROW
from tenancy import (
    attempt,
    await_scan,
    bearer,
    endpoints,
    identity,
    requests_by_tenant,
    tls_table,
    two_pools,
    with_tokens,
)

START, END = {"sequence_start": True}, {"sequence_end": True}
INFER = "/inference.GRPCInferenceService/ModelInfer"
PASS = 0x5EED
FORGED = {"tidegate-pass": f"{PASS:x}", "tidegate-caller": "1 2 cms", "tidegate-via": "abc"}
LOCALS = with_tokens(cms={}, dune={}, ligo={}, eve={})


@pytest.fixture(scope="module")
def far(module_lab, site, witness, authority):
    tls = tls_table(authority.issue("/CN=far"), client_cas=authority.certificate)
    secure = listening_at(free_address(), tls=tls)["endpoints"]["main"]
    gateway, admin = far_side(
        module_lab,
        site.first,
        witness,
        endpoints=endpoints(**listening_at(free_address())["endpoints"], secure=secure),
        limits={"message_size": "1MiB"},
        tenants={
            **with_tokens(site={"relay": True}, few={"relay": True, "max_subjects": 2}, plain={}),
            "certified": {"certificates": ["/CN=near"]},
        },
    )
    await_models_as(module_lab, gateway, "plain")
    return SimpleNamespace(gateway=gateway, admin=admin, address=gateway.address)


def await_models_as(lab, gateway, tenant):
    rpc = lab.rpc(gateway.address, bearer(tenant))
    for name in ("affine", "witness"):
        wait_until(lambda x=name: rpc.call("ModelMetadata", name=x).code == "OK", name)


@pytest.fixture(scope="module")
def relay(module_lab, far):
    return near_side(module_lab, far, "site", tenants=LOCALS)[0]


def test_a_token_over_tls(far, lab, authority):
    flags = ["--backend", far.gateway.endpoints["secure"].grpc]
    flags += [
        "--backend-ca",
        authority.certificate,
        "--backend-token-file",
        token_file(lab, "site"),
    ]
    near = lab.gateway(flags=[str(flag) for flag in flags])
    assert [identity(far.admin, near.address, each) for each in TRANSPORTS] == ["site"] * 3


def test_a_client_certificate(far, lab, authority):
    tls = tls_table(authority.issue("/CN=near"), ca=authority.certificate)
    near, _ = started(lab, one_pool(far.gateway.endpoints["secure"], tls=tls))
    assert [identity(far.admin, near.address, each) for each in TRANSPORTS] == ["certified"] * 3


@pytest.mark.parametrize(
    ("keys", "is_valid"),
    [
        ({}, False),
        ({"tls": {"plain_http": True}}, False),
        ({"tls": {}}, True),
        ({"token_without_tls": True}, True),
    ],
)
def test_a_token_leaves_the_machine_in_the_clear_only_if_allowed(lab, authority, keys, is_valid):
    pool = {"backends": ["192.0.2.1:8001"], "token_file": token_file(lab, "site"), **keys}
    if "tls" in keys:
        pool["tls"] = {**keys["tls"], "ca": authority.certificate}
    result = check(files.replace(lab.path("config"), to_toml({"pools": {"far": pool}})))
    assert (result.returncode == 0, "in the clear" not in result.stderr) == (is_valid, is_valid)
    assert bearer("site").token not in result.stdout + result.stderr


def test_a_wrong_token_is_a_warning_until_its_file_is_mended(far, lab):
    path = token_file(lab, "wrong")
    near, admin = started(lab, one_pool(far.address, token_file=path), ready=False)
    warnings = wait_until(lambda: admin.status()["warnings"], "a warning")
    assert any(far.address.grpc in text and "token" in text for text in warnings), warnings
    assert admin.status()["gpus"] == 0
    assert bearer("wrong").token not in str(warnings) + near.log()
    files.replace(path, bearer("site").token)
    await_models(near, "affine")
    admin.await_no_warning()
    assert identity(far.admin, near.address, "http") == "site"


def test_guests_have_their_own_usage_and_sequences(far, relay, lab, transport):
    for name in ("cms", "dune"):
        assert identity(far.admin, relay.address, transport, bearer(name)) == f"site/{name}"
    before = requests_by_tenant(far.admin).total()
    cms, dune = (
        lab.client(relay.address, transport, credentials=bearer(x)) for x in ("cms", "dune")
    )
    steps = [(cms, 1, START), (dune, 2, START), (cms, 0, END), (dune, 0, END)]
    answers = [x.infer("accumulator", step(n), sequence_id=5, **flag) for x, n, flag in steps]
    assert [answer.output for answer in answers] == [[1], [2], [31], [62]]
    wait_until(lambda: requests_by_tenant(far.admin).total() == before + 4, "their count")


def test_guests_are_bounded_in_number(far, lab):
    near, _ = near_side(lab, far, "few", tenants=LOCALS)
    names = [identity(far.admin, near.address, "grpc", bearer(x)) for x in [*LOCALS, "cms"]]
    assert names == ["few/cms", "few/dune", "few/(other)", "few/(other)", "few/cms"]


def test_guests_keep_to_the_relays_cap_models_pools_and_privileges(site, lab):
    scan = {"relay": True, "cap": 0, "models": ["affine", "other"], "pools": ["one"]}
    config = {"pools": two_pools(site), "tenants": with_tokens(scan=scan, cms={})}
    far, admin = started(lab, config)
    near, _ = near_side(lab, far, "scan", tenants=with_tokens(cms={"control": {"models": True}}))
    cms, before = bearer("cms"), site.second.successes("affine")
    rpc = lab.rpc(near.address, cms)
    assert {model.name for model in rpc.call("RepositoryIndex").reply.models} == {"affine"}
    assert {rpc.infer(grpc_request(x, ROW)).code for x in ("sleeper", "other")} == {"NOT_FOUND"}
    assert rpc.call("RepositoryModelLoad", model_name="affine").code == "PERMISSION_DENIED"

    calls = [lab.background(attempt, near.address, each, cms) for each in TRANSPORTS]
    await_scan(admin, running=0, waiting_for="cap")
    assert not any(call.done() for call in calls)
    admin.output("tenant", "set", "scan", "--cap", "none")
    assert [call.result() for call in calls] == ["OK"] * 3
    assert site.second.successes("affine") == before


def hello(rpc):
    call = rpc.channel.unary_unary("/tidegate.Link/Hello")
    message = b"\x09" + struct.pack("<Q", PASS)
    return outcome(call.future(message, timeout=PATIENCE, metadata=rpc.headers)).code


def forge(lab, far, address, tenant, greets, transports=TRANSPORTS):
    """Claims to be `cms`. Returns who was billed, and the headers that Triton saw."""
    before, rpc = requests_by_tenant(far.admin), lab.rpc(address, bearer(tenant))
    if greets:
        hello(rpc)
    rpc.headers += tuple(FORGED.items())
    word, seen = texts("word"), set()
    for transport in transports:
        if transport == "grpc":
            (text,) = first_output(rpc.infer(grpc_request("witness", word)).reply)
        elif transport == "stream":
            (message,) = rpc.stream([grpc_request("witness", word)]).reply
            (text,) = first_output(message.infer_response)
        else:
            call = "POST", "/v2/models/witness/infer", json_request(word), FORGED, bearer(tenant)
            (text,) = fetch(address.http, *call).json()["outputs"][0]["data"]
        seen |= set(json.loads(json.loads(text)["parameters"]))

    def billed():
        counts = requests_by_tenant(far.admin) - before
        return counts.total() == len(transports) and set(counts)

    return wait_until(billed, "the requests' count"), {x for x in seen if "tidegate" in x}


@pytest.mark.parametrize("greets", [False, True], ids=["headers", "hello"])
def test_an_ordinary_tenant_cannot_forge_an_identity(far, relay, lab, greets):
    assert forge(lab, far, far.address, "plain", greets) == ({"plain"}, set())
    assert forge(lab, far, relay.address, "eve", greets) == ({"site/eve"}, set())


def test_the_forgery_is_one_that_a_relay_itself_is_believed_with(far, lab):
    assert forge(lab, far, far.address, "site", True, ["grpc"]) == ({"site/cms"}, set())
    assert forge(lab, far, far.address, "site", False) == ({"site"}, set())


def test_a_relay_that_is_an_ordinary_tenant_has_no_guests(far, lab):
    near, _ = near_side(lab, far, "plain", tenants=LOCALS)
    assert forge(lab, far, near.address, "cms", False) == ({"plain"}, set())


def test_no_forgery_passes_a_proxy_that_forwards_headers_and_not_the_greeting(far, lab):
    """That is what an old gateway does. This one has the credentials of a relay."""
    upstream, address = lab.rpc(far.address, bearer("site")), free_address()

    def forward(request, context):
        headers = [(key, value) for key, value in context.invocation_metadata() if key in FORGED]
        return upstream.channel.unary_unary(INFER)(request, metadata=[*upstream.headers, *headers])

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(forward)}
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    proxy = grpc.server(lab.enter_context(ThreadPoolExecutor(1)), [handler])
    proxy.add_insecure_port(address.grpc)
    proxy.start()
    lab.callback(proxy.stop, None)
    assert forge(lab, far, address, "eve", True, ["grpc"]) == ({"site"}, set())


def zstd(*blocks, window_log=17):
    """A frame of raw blocks, given as bytes, and of runs of zeros, given as lengths."""
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(window_log - 10) << 3])
    for place, block in enumerate(blocks, 1):
        kind, size, data = (1, block, b"\0") if isinstance(block, int) else (0, len(block), block)
        frame += (size << 3 | kind << 1 | (place == len(blocks))).to_bytes(3, "little") + data
    return frame


def send_packed(far, frame):
    """Sends a message marked as compressed, which grpc's own client cannot. Returns the code."""
    headers = ["content-type: application/grpc", "grpc-encoding: tidegate-zstd"]
    headers += [f"authorization: Bearer {bearer('site').token}"]
    command = [program("curl"), "-si", "--http2-prior-knowledge", "--noproxy", "*"]
    command += [*(f"-H{x}" for x in headers), "--data-binary", "@-", far.address.grpc + INFER]
    message = struct.pack("!BI", 1, len(frame)) + frame
    result = subprocess.run(command, input=message, capture_output=True, timeout=PATIENCE)
    found = re.search(rb"grpc-status: (\d+)", result.stdout)
    assert found, result
    return next(code.name for code in grpc.StatusCode if code.value[0] == int(found[1]))


def test_a_body_that_inflates_too_far_or_is_corrupt_is_refused(far):
    request = grpc_request("affine", ROW).SerializeToString()
    good = zstd(request[:9], request[9:])
    assert send_packed(far, good) == "OK"
    codes = {
        "just-over": send_packed(far, zstd(*[1 << 17] * 8, 1)),
        "gigabyte": send_packed(far, zstd(*[1 << 17] * 8192)),
        "no-frame": send_packed(far, request),
        "empty": send_packed(far, b""),
        "cut-short": send_packed(far, good[:-1]),
        "trailing": send_packed(far, good + b"x"),
        "checksum": send_packed(far, good[:4] + b"\x04" + good[5:] + b"1234"),
        "huge-window": send_packed(far, zstd(request, window_log=30)),
    }
    assert {codes.pop("just-over"), codes.pop("gigabyte")} == {"RESOURCE_EXHAUSTED"}
    assert set(codes.values()) <= {"INTERNAL", "INVALID_ARGUMENT"}, codes
    assert send_packed(far, good) == "OK"
    wait_until(lambda: not far.admin.metric("tidegate_memory_used_bytes"), "the memory's return")


@pytest.fixture
def old(lab):
    """Starts a gateway of the last release without links."""
    if not (path := os.environ.get("TIDEGATE_OLD_BIN")):
        pytest.skip("TIDEGATE_OLD_BIN does not name a build of d18c707")

    def start(config):
        config = {**listening_at(free_address()), **config}
        gateway = Gateway(lab.path("old"), config, (), WITH_ADMIN_TOKEN, Path(path))
        lab.gateways.append(lab.enter_context(gateway))
        gateway.await_ready()
        return gateway

    return start


def test_no_forgery_passes_an_old_relay(witness, lab, old):
    owned = listening_at(free_address(), tenant="site")
    gateway, admin = far_side(lab, witness, tenants={"site": {"relay": True}}, **owned)
    near = old({**one_pool(gateway.address), "tenants": LOCALS})
    assert forge(lab, SimpleNamespace(admin=admin), near.address, "eve", True) == ({"site"}, set())


@pytest.mark.parametrize("role", ["near", "far"])
def test_an_old_gateway_works_in_either_role(site, lab, old, role):
    if role == "near":
        near = old(one_pool(far_side(lab, site.second)[0].address))
    else:
        near, _ = near_side(lab, old(one_pool(site.second.address)))
    await_models(near, "affine", "accumulator", "words")
    for transport in TRANSPORTS:
        client = lab.client(near.address, transport)
        assert client.infer("affine", ROW).output == [4, 6, 8, 10]
        steps = [client.infer("accumulator", step(1), sequence_id=9, **x) for x in (START, END)]
        assert [answer.output for answer in steps] == [[1], [32]]
    assert len(lab.rpc(near.address).stream([grpc_request("words", texts("a b"))]).reply) == 2
    assert Admin(near).status()["warnings"] == []

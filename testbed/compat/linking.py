"""Steps that the tests of links share."""

from dataclasses import asdict

from harness import files
from harness.address import free_address, split
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.gateway import one_pool
from harness.relay import Relay
from harness.waiting import wait_until
from tenancy import bearer


def listening_at(address, **keys):
    """Ports in Triton's order, where a gateway looks for those of its backend."""
    return {"endpoints": {"main": {**asdict(address), **keys}}}


def started(lab, config, ready=True):
    gateway = lab.gateway({**listening_at(free_address()), **config}, (), ready, WITH_ADMIN_TOKEN)
    return gateway, Admin(gateway)


def far_side(lab, *servers, **tables):
    return started(lab, {**one_pool(*(server.address for server in servers)), **tables})


def token_file(lab, tenant):
    return files.replace(lab.path("token"), bearer(tenant).token)


def near_side(lab, far, tenant=None, pool=None, **tables):
    """A ready relay, which is `tenant` at `far`. `pool` has further keys of its only pool."""
    keys = {"token_file": token_file(lab, tenant)} if tenant else {}
    return started(lab, {**one_pool(far.address, **keys, **(pool or {})), **tables})


def grpc_only(lab, gateway):
    """An address that leads to the gateway's gRPC port, with nothing on the ports beside it."""
    port = split(free_address().grpc)[1]
    return lab.enter_context(Relay(gateway.address.grpc, port=port)).address


def await_models(gateway, *names):
    wait_until(lambda: all(gateway.has_model(name) for name in names), f"the models {names}")


def wire_bytes(gateway):
    """Sent and received."""
    name = "tidegate_link_wire_bytes_total"
    return [gateway.metric(name, direction=way) for way in ("sent", "received")]

"""Gateways that take nodes, and nodes that join them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import files
from harness.address import HOST
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.gateway import Gateway
from harness.lab import Lab
from harness.models import Model
from harness.node import Node
from harness.triton import Triton
from harness.waiting import wait_until

POOL = "batch"
TOKEN = "node-token-9d41c7e2b05f"


def joinable(listen: str = f"{HOST}:0", **admission: object) -> dict[str, Any]:
    """A configuration whose pool admits `TOKEN`. `admission` goes into the pool's `join`."""
    pool = {"join": {"tokens": [TOKEN], **admission}}
    return {"join": {"listen": listen}, "pools": {POOL: pool}}


def open_gateway(lab: Lab, config: Mapping[str, Any] | None = None) -> Gateway:
    """It is not ready before a node has joined."""
    return lab.gateway(config or joinable(), ready=False, env=WITH_ADMIN_TOKEN)


def own_triton(lab: Lab, *models: Model) -> Triton:
    """One that is left for a node to start."""
    triton = Triton(lab.path("triton"), models)
    lab.callback(triton.kill)
    return triton


def start_node(
    lab: Lab,
    gateway: Gateway | str,
    triton: Triton,
    *flags: str | Path,
    token: str | None = TOKEN,
    pool: str = POOL,
    tls: bool = False,
    env: Mapping[str, str | None] | None = None,
    prefix: Sequence[str] = (),
) -> Node:
    """The node starts `triton`, unless that is running."""
    address = gateway if isinstance(gateway, str) else gateway.join_address
    words: list[str | Path] = ["--gateway", address, "--pool", pool, *flags]
    words += [] if tls else ["--no-tls"]
    words += ["--token-file", files.replace(lab.path("token"), token)] if token else []
    words += ["--triton", triton.address.grpc] if triton.running else ["--", *triton.program]
    node = Node(lab.path("node"), words, {**triton.environment, **(env or {})}, prefix)
    return lab.enter_context(node)


def await_serving(gateway: Gateway, *nodes: Node) -> None:
    """Until these are the only nodes that are up, and each has offered its models."""
    names, admin = {node.name for node in nodes}, Admin(gateway)

    def are_serving() -> bool:
        rows = admin.status()["backends"]
        return names == {row["name"] for row in rows if row.get("node") and row["state"] == "up"}

    wait_until(are_serving, f"only {names} to serve")


def await_holders(gateway: Gateway, model: str, count: int) -> None:
    def is_reached() -> bool:
        return gateway.metric("tidegate_model_servers", model=model) == count

    wait_until(is_reached, f"{count} servers of {model}")


def descendants(pid: int) -> set[int]:
    children = {child for child, parent in living().items() if parent == pid}
    return children.union(*map(descendants, children))


def living() -> dict[int, int]:
    """The parent of each process that has not ended."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent, *_ = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue  # It exited after the listing.
        if state != "Z":
            found[int(stat.parent.name)] = int(parent)
    return found

"""Each request is placed by itself, and accounted for."""

import re

from harness import models
from harness.messages import first_output, floats, grpc_request, json_request
from harness.waiting import wait_until
from harness.web import fetch
from support import ROW


def test_one_connection_uses_every_server(site, lab):
    servers = (site.first, site.second)
    before = [server.successes("sleeper") for server in servers]
    rpc = lab.rpc(site.gateway.address)
    calls = [rpc.submit(grpc_request("sleeper", floats([[n, 0, 0, 1]]))) for n in range(200)]
    assert [first_output(call.result()) for call in calls] == [[n + 1] for n in range(200)]
    for server, earlier in zip(servers, before, strict=True):
        assert server.successes("sleeper") > earlier


def test_a_large_batch_goes_to_the_server_that_takes_it(lab, transport):
    small = lab.triton(models.affine(max_batch_size=2))
    large = lab.triton(models.affine(max_batch_size=16))
    gateway = lab.front(small, large, scheduling={"tries": 1})
    client = lab.client(gateway.address, transport)
    for _ in range(10):
        assert client.infer("affine", floats([[1]] * 16)).output == [3] * 16
    assert gateway.metric("tidegate_backend_requests_total", backend=small.address.grpc) == 0


def test_replies_say_where_their_time_went(site, lab):
    path, body = "/v2/models/other/infer", json_request(ROW)
    call = lab.rpc(site.gateway.address).submit(grpc_request("other", ROW))
    for timing in (
        fetch(site.gateway.address.http, "POST", path, body).headers["server-timing"],
        dict(call.trailing_metadata())["server-timing"],
    ):
        assert re.fullmatch(r'queue;dur=[\d.]+, backend;dur=[\d.]+, pool;desc="two"', timing)


def test_metrics_count_requests_by_outcome_and_backend(lab):
    server = lab.triton(models.affine())
    gateway = lab.front(server)
    for protocol, count in (("grpc", 3), ("http", 5)):
        client = lab.client(gateway.address, protocol)
        for _ in range(count):
            assert client.infer("affine", ROW).code == "OK"
        assert client.infer("affine", floats([[[1]]])).code == "INVALID_ARGUMENT"

    def requests(**labels):
        return gateway.metric("tidegate_requests_total", model="affine", **labels)

    wait_until(lambda: requests() >= 10, "the last request to be counted")
    assert [requests(protocol=name, outcome="ok") for name in ("grpc", "http")] == [3, 5]
    assert requests(outcome="error") == 2
    backend = {"pool": "main", "backend": server.address.grpc}
    assert gateway.metric("tidegate_backend_requests_total", model="affine", **backend) == 10
    assert gateway.metric("tidegate_backend_up", **backend) == 1


def test_a_connection_carries_any_number_of_requests(site, lab, transport):
    client = lab.client(site.gateway.address, transport)
    # General proxies close a connection after 100 or 1,000.
    for number in range(1_050):
        assert client.infer("other", floats([[number]])).output == [2 * number + 3]

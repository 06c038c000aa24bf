"""What is tried again, what is not, and what waits for a server to return."""

from collections import Counter

from harness import models
from harness.client import TRANSPORTS
from harness.messages import floats, grpc_request
from harness.waiting import wait_until
from support import ROW, queue_length, server_with

ROUND_ROBIN = {"policy": "round-robin"}
SHORT_QUEUE = models.sleeper(max_batch_size=1, queue_size=1)
NEGATIVE = floats([[-1]])


def fill_queue(lab, server):
    """Fills a server's own queue behind the gateway's back."""
    gate, rpc = lab.gate(), lab.rpc(server.address)
    calls = [rpc.submit(grpc_request("sleeper", ROW, **gate.parameters))]
    gate.await_arrivals()

    def refuses():
        calls.append(rpc.submit(grpc_request("sleeper", ROW)))
        return any(call.done() for call in calls)

    wait_until(refuses, "the queue to fill")
    # A call is cancelled when its object is dropped.
    lab.callback(calls.clear)


def test_a_full_queue_is_retried_elsewhere_and_is_no_sickness(lab, transport):
    full, free = lab.tritons(2, SHORT_QUEUE)
    gateway = lab.front(full, free, scheduling=ROUND_ROBIN)
    fill_queue(lab, full)
    client = lab.client(gateway.address, transport)
    assert [client.infer("sleeper", ROW).output for _ in range(20)] == [[10]] * 20
    assert gateway.metric("tidegate_retries_total") > 0
    assert gateway.is_up(full.address)


def test_a_full_queue_inside_an_ensemble_is_tried_as_often_as_any(lab):
    server = lab.triton(SHORT_QUEUE, models.wrapper("outer", SHORT_QUEUE))
    gateway = lab.front(server, scheduling={"tries": 3})
    fill_queue(lab, server)
    request = grpc_request("outer", ROW, request_id="mine")
    ours = lab.rpc(gateway.address).infer(request)
    assert ours.text == "in ensemble 'outer', [request id: mine] Exceeds maximum queue size"
    assert ours == lab.rpc(server.address).infer(request)
    assert gateway.metric("tidegate_backend_requests_total") == 4 * 3


def test_a_crowd_is_served_by_an_ensemble_whose_step_has_a_short_queue(lab):
    step = models.sleeper(fixed_ms=20, max_batch_size=8, queue_size=3)
    gateway = lab.front(*lab.tritons(2, step, models.wrapper("outer", step)))

    def caller(transport):
        client = lab.client(gateway.address, transport)
        return [client.infer("outer", ROW) for _ in range(6)]

    callers = [lab.background(caller, TRANSPORTS[number % 3]) for number in range(50)]
    answers = [answer for each in callers for answer in each.result()]
    assert Counter(answer.text for answer in answers) == {"": 300}
    assert [answer.output for answer in answers] == [[10]] * 300


def test_tries_are_bounded_and_end_with_tritons_error(lab):
    server = lab.triton(SHORT_QUEUE)
    gateway = lab.front(server, scheduling={"tries": 3})
    fill_queue(lab, server)
    request = grpc_request("sleeper", ROW, request_id="mine")
    ours = lab.rpc(gateway.address).infer(request)
    assert "Exceeds maximum queue size" in ours.text
    assert ours == lab.rpc(server.address).infer(request)
    # Being turned away costs no GPU time, so it may happen four times per try.
    assert gateway.metric("tidegate_backend_requests_total") == 4 * 3


def test_retrying_work_that_may_have_run_can_be_turned_off(lab, transport):
    servers = lab.tritons(2, models.sleeper())
    gateway = lab.front(*servers, models={"sleeper": {"retry_executed": False}})
    client, gate = lab.client(gateway.address, transport), lab.gate()
    running = lab.background(client.infer, "sleeper", ROW, **gate.parameters)
    server_with(gate.await_arrivals()[0], servers).kill()
    gate.open()
    assert running.result().code in ("UNAVAILABLE", "IN_BAND")
    assert [client.infer("sleeper", ROW).output for _ in range(10)] == [[10]] * 10
    assert len(gate.arrivals()) == 1


def test_requests_that_every_server_fails_take_no_server_out(lab):
    servers = lab.tritons(2, models.affine(on_negative="error"))
    gateway = lab.front(*servers, scheduling=ROUND_ROBIN)
    client = lab.client(gateway.address, "grpc")
    real = lab.client(servers[0].address, "grpc").infer("affine", NEGATIVE)
    assert [client.infer("affine", NEGATIVE) for _ in range(50)] == [real] * 50
    assert [client.infer("affine", ROW).code for _ in range(20)] == ["OK"] * 20
    assert all(server.successes("affine") > 0 for server in servers)


def test_a_server_that_fails_what_others_serve_is_taken_out_and_probed_back_in(lab):
    sick, healthy = lab.triton(models.affine(on_negative="error")), lab.triton(models.affine())
    gateway = lab.front(sick, healthy, scheduling=ROUND_ROBIN)
    client = lab.client(gateway.address, "grpc")

    def failures():
        # This Triton's own failure counters leave out errors that a Python model returns.
        return gateway.metric("tidegate_backend_requests_total", backend=sick.address.grpc)

    def is_avoided():
        before = failures()
        answers = [client.infer("affine", NEGATIVE).output for _ in range(20)]
        return answers == [[-1]] * 20 and failures() == before > 0

    wait_until(is_avoided, "the sick server to be taken out")

    def is_used():
        assert client.infer("affine", NEGATIVE).output == [-1]
        return sick.successes("affine") > 5

    sick.load(models.affine())
    wait_until(is_used, "the cured server to get work")


def test_requests_wait_while_all_servers_are_lost(lab):
    server = lab.triton(models.sleeper())
    gateway = lab.front(server)
    rpc = lab.rpc(gateway.address)

    def description():
        calls = ("ModelReady", "ModelMetadata", "ModelConfig")
        return [rpc.call("RepositoryIndex"), *(rpc.call(call, name="sleeper") for call in calls)]

    before = description()
    server.kill()
    wait_until(lambda: not gateway.is_up(server.address), "the loss to show")
    clients = [lab.client(gateway.address, transport) for transport in TRANSPORTS]
    waiting = [lab.background(client.infer, "sleeper", ROW) for client in clients]
    wait_until(lambda: queue_length(gateway) == 3, "the requests to be held")

    # A job that starts now must not notice either.
    assert gateway.is_ready()
    assert description() == before
    assert len(rpc.call("ModelStatistics", name="sleeper").reply.model_stats) == 1

    server.start()
    assert [call.result().output for call in waiting] == [[10]] * 3


def test_the_wait_ends_after_the_hold_time(lab):
    server = lab.triton(models.sleeper())
    gateway = lab.front(server, scheduling={"hold": "3s"})
    server.kill()
    answer = lab.client(gateway.address, "grpc").infer("sleeper", ROW)
    assert answer.code == "UNAVAILABLE"
    assert "sleeper" in answer.text
    wait_until(lambda: not gateway.has_model("sleeper"), "the model to stop being ready")

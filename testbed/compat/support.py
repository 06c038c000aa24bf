"""Steps that several test files share."""

import itertools

from harness import metrics
from harness.gateway import one_pool
from harness.messages import floats, grpc_request, step, texts
from harness.waiting import wait_until

# An input for the sleeper, whose output is then [10].
ROW = floats([[1, 2, 3, 4]])
# Arguments of `Client.infer`. The decoupled model is last, since an error that follows its reply on
# one stream can crash Triton.
GOOD_AND_BAD = [
    ("affine", ROW, "", "id"),
    ("affine", ROW, "1"),
    ("affine", ROW, "7"),
    ("affine", floats([[-1]])),
    ("affine", floats([[1]] * 9)),
    ("affine", {"x" * 500: ROW["INPUT"]}),
    ("accumulator", step(1)),
    ("absent", ROW),
    ("words", texts("one")),
]


def row_sum(row):
    return [sum(row)]


def doubled_plus_one(row):
    return [2 * value + 1 for value in row]


def states(steps):
    return list(itertools.accumulate(steps, lambda state, value: (31 * state + value) % 1_000_003))


def flags(position, length):
    return {"sequence_start": position == 0, "sequence_end": position == length - 1}


def server_with(pid, servers):
    return next(server for server in servers if server.running and server.pid == pid)


def queue_length(gateway):
    return gateway.metric("tidegate_queue_length")


def narrow_gateway(lab, server):
    """A gateway that lets one row at a time into the server, so that its own queue fills."""
    return lab.gateway(one_pool(server.address, window=1))


def jam(lab, gateway, server):
    """Blocks a narrow gateway's sleeper until the returned gate opens.

    Afterwards new requests wait in the gateway's queue. Also returns the calls that block it.
    """
    gate, rpc = lab.gate(), lab.rpc(gateway.address)
    calls = [rpc.submit(grpc_request("sleeper", ROW, **gate.parameters))]
    gate.await_arrivals()
    # A window may be exceeded by a little, so it takes a few to leave one in the queue.
    calls += [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(4)]

    def settled():
        in_server = metrics.total(server.address.metrics, "nv_inference_pending_request_count")
        queued = queue_length(gateway)
        return queued > 0 and queued + in_server == 4

    wait_until(settled, "the gateway's queue to fill")
    return gate, calls

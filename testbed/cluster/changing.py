"""Steps that the tests of changing pools share."""

from contextlib import contextmanager

import pytest

from harness.emulator import Emulator
from harness.load import CheckedLoad
from harness.messages import first_output, floats, grpc_request
from harness.waiting import wait_until


def start_emulator(lab, profile="t4", models=("echo",)):
    return lab.enter_context(Emulator(lab.path("emulator"), profile, models=models))


@contextmanager
def echo_load(lab, address):
    """Load on emulators, whose replies must equal those of another one. No request may fail."""
    reference = lab.rpc(start_emulator(lab, "instant").address)

    def expected(row):
        reply = reference.infer(grpc_request("echo", floats([row]))).reply
        return pytest.approx(first_output(reply))

    with CheckedLoad(address, "echo", expected, clients=6) as load:
        yield load
    assert load.failures == []


def await_servers(states, *addresses):
    """Waits until `states()` has just these servers, all up."""
    wanted = dict.fromkeys(addresses, "up")
    try:
        wait_until(lambda: states() == wanted, "the servers to change")
    except TimeoutError:
        assert states() == wanted

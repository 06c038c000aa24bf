"""Stopping the gateway, and changing its configuration under load."""

import signal

import grpc

from harness import models
from harness.gateway import one_pool
from harness.load import CheckedLoad
from harness.messages import first_output, grpc_request
from harness.rpc import Stream
from harness.waiting import wait_until
from support import ROW, jam, narrow_gateway, queue_length, row_sum

MODEL = models.sleeper(row_ms=5, max_batch_size=4)


def reloads(gateway, result):
    return gateway.metric("tidegate_config_reloads_total", result=result)


def test_sigterm_finishes_accepted_work(lab):
    server = lab.triton(models.sleeper(max_batch_size=1))
    gateway = narrow_gateway(lab, server)
    gate, calls = jam(lab, gateway, server)
    waiting = queue_length(gateway)
    over_http = lab.background(lab.client(gateway.address, "http").infer, "sleeper", ROW)
    rpc, states = lab.rpc(gateway.address), []
    stream = Stream(rpc)
    stream.send(grpc_request("sleeper", ROW))
    wait_until(lambda: queue_length(gateway) == waiting + 2, "the requests to be accepted")
    rpc.channel.subscribe(states.append)
    lab.callback(rpc.channel.unsubscribe, states.append)
    wait_until(lambda: states[-1:] == [grpc.ChannelConnectivity.READY], "the channel's state")

    gateway.signal(signal.SIGTERM)
    wait_until(lambda: not gateway.is_ready(), "readiness to go off")
    # GOAWAY makes a channel idle while its calls go on.
    wait_until(lambda: states[-1] != grpc.ChannelConnectivity.READY, "GOAWAY")
    assert gateway.running

    gate.open()
    assert [first_output(call.result()) for call in calls] == [[10]] * len(calls)
    assert over_http.result().output == [10]
    assert first_output(stream.receive().infer_response) == [10]
    stream.finish()
    assert gateway.wait() == 0


def test_reloads_move_the_load_without_losing_a_request(lab):
    old, new = lab.tritons(2, MODEL)
    gateway, gate = lab.front(old), lab.gate()
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
        gateway.configure(one_pool(old.address, new.address))
        wait_until(lambda: new.successes("sleeper") > 10, "the changed file to be noticed")

        gateway.configure({"pools": {"renamed": {"backends": [new.address.grpc]}}})
        wait_until(lambda: reloads(gateway, "ok") >= 2, "the second reload")
        load.advance()
        left_at = old.successes("sleeper")
        load.advance()
        assert old.successes("sleeper") == left_at
    assert load.failures == []
    assert gateway.metric("tidegate_backend_up", pool="renamed") == 1

    # A request that is running on a server when that is removed still finishes.
    running = lab.rpc(gateway.address).submit(grpc_request("sleeper", ROW, **gate.parameters))
    gate.await_arrivals()
    gateway.configure(one_pool(old.address))
    wait_until(lambda: reloads(gateway, "ok") >= 3, "the third reload")
    gate.open()
    assert first_output(running.result()) == [10]


def test_replacing_every_server_at_once_loses_no_request(lab):
    old, new = lab.tritons(2, MODEL)
    gateway = lab.front(old)
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        load.advance()
        gateway.configure(one_pool(new.address))
        wait_until(lambda: load.failures or new.successes("sleeper") > 10, "the new server")
    assert load.failures == []


def test_sighup_reloads(site, lab):
    gateway = lab.front(site.first, site.second)
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        for count in range(1, 4):
            gateway.signal(signal.SIGHUP)
            wait_until(lambda n=count: reloads(gateway, "ok") >= n, "the reload")
            load.advance(30)
    assert load.failures == []


def test_a_bad_file_is_reported_and_changes_nothing(site, lab):
    gateway = lab.front(site.first)
    with CheckedLoad(gateway.address, "sleeper", row_sum) as load:
        gateway.configure({**one_pool(site.second.address), "helth": {"interval": "1s"}})
        wait_until(lambda: reloads(gateway, "failed"), "the failed reload")
        load.advance()
    assert load.failures == []
    assert "tidegate.toml:" in gateway.log()
    assert "helth" in gateway.log()
    assert (gateway.has_model("text"), gateway.has_model("other")) == (True, False)

    gateway.configure(one_pool(site.second.address))
    wait_until(lambda: gateway.has_model("other"), "the corrected file")

"""CPU per request, beside general proxies."""

import argparse
from dataclasses import replace

from bench import traffic, usage
from bench.options import positive
from bench.peers import Envoy, HAProxy, Nginx
from bench.result import GATEWAY, NO_FAILURES, Target
from bench.run import Benchmark, Proxy, Run
from bench.traffic import Load
from harness import models
from harness.address import Address
from harness.emulator import Emulator
from harness.gateway import one_pool

SIZES = {"1kB": 1_000, "200kB": 200_000, "3MB": 3_000_000}
IN_FLIGHT = 16


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cost").add_argument
    add("--server", choices=["triton", "emulator"], default="triton", help="default: triton")
    add("--protocol", choices=["grpc", "http"], default="grpc", help="default: grpc")
    add("--workers", type=positive(int), default=2, metavar="N", help="of each proxy; default: 2")


def start_server(run: Run) -> Address:
    if run.options.server == "emulator":
        run.result.servers = "emulated, answering at once"
        return run.lab.enter_context(Emulator(run.lab.path("emulator"), models=["echo"])).address
    server = run.lab.triton(models.sleeper("echo", fixed_ms=0, width=-1))
    run.uses_triton(server, "with a model that returns the sum of its input")
    return server.address


def measure(run: Run) -> None:
    result, workers, seconds = run.result, run.options.workers, run.seconds(2)
    result.method = f"""
        loadgen keeps {IN_FLIGHT} requests in flight over {run.options.protocol}, through one proxy
        to one server, for {seconds:g} s. Each proxy has {workers} workers and is warmed up at each
        size. The proxies take turns, {run.repeats} times.

        The cost is the user and system time of all the proxy's processes, from /proc, divided by
        the requests that the server's statistics count. The peers' settings are in
        testbed/bench/templates."""
    result.columns = {"cpu_us": "CPU per request, µs", "rate": "Requests/s", "failed": "Failed"}

    server = start_server(run)
    proxies: dict[str, Proxy] = {
        GATEWAY: run.lab.gateway(one_pool(server), [f"--workers={workers}"])
    }
    kinds = (Nginx, HAProxy, Envoy) if run.has_envoy() else (Nginx, HAProxy)
    for kind in kinds:
        proxies[kind.name] = run.peer(kind(run.lab.path("peer"), [server], workers))

    for case in run.cases:
        shape = f"INPUT:{SIZES[case] // 4}"
        load = Load("echo", shape=shape, protocol=run.options.protocol, concurrency=IN_FLIGHT)
        for proxy in proxies.values():
            traffic.send(proxy.address, replace(load, count=4 * IN_FLIGHT), [server])
        for _, name, proxy in run.rounds(proxies):
            before = usage.cpu_seconds(proxy.pid)
            outcome = traffic.send(proxy.address, replace(load, seconds=seconds), [server])
            cpu_us = (usage.cpu_seconds(proxy.pid) - before) * 1e6 / outcome.served
            rate = outcome.report["requests_per_second"]
            run.record(case, name, outcome, cpu_us=cpu_us, rate=rate)
        for kind in kinds:
            target = Target("at most", 1.5) if kind is Nginx else None
            result.compare(case, "cpu_us", GATEWAY, kind.name, target)
        result.check(case, "failed", GATEWAY, NO_FAILURES)


BENCHMARK = Benchmark(
    "cost", "CPU per request beside general proxies", measure, list(SIZES), add_options=add_options
)

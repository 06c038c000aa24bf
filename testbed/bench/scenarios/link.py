"""What a relay beside the clients gains on a narrow path, what it costs, and losing a site."""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from bench import tensors, traffic
from bench.result import Plot, Target
from bench.run import Benchmark, Run
from bench.tensors import EVENTS, JETS, PATCHES, RANDOM, Tensors
from bench.traffic import Ledger, Load, Outcome
from bench.usage import CpuMeter
from harness.address import Address
from harness.gateway import Gateway
from harness.generators import Protocol
from harness.relay import Relay
from harness.triton import Triton
from harness.waiting import wait_until
from harness.wan import Wan

DIRECT, DEFLATE, RELAY = "direct", "client's deflate", "relay"
PROTOCOLS: dict[str, Protocol] = {"gRPC": "grpc", "HTTP": "http"}
MBITS, ROUND_TRIP_MS = 20, 50
# Enough to fill the path with compressed requests.
IN_FLIGHT = {JETS: 48, EVENTS: 16, PATCHES: 16, RANDOM: 8}
# Each goes through its samples a whole number of times.
COUNTED = {JETS: 160, EVENTS: 80, PATCHES: 16, RANDOM: 80}
PATH_SECONDS, CPU_SECONDS, CAP_SECONDS, WARMUP = 2, 1, 2.5, 0.75
CUTS = {"silent": signal.SIGSTOP, "reset": signal.SIGKILL}
CUT_REQUESTS, TIMEOUT = 400, 20

MOST_ON_WIRE = {JETS: 0.263, EVENTS: 0.2, PATCHES: 0.05, RANDOM: 1.03}
SPEED_UP = {JETS: Target("at least", 3.5), EVENTS: None, PATCHES: Target("at least", 15)}
PLOTS = [
    Plot(f"How many rows a second cross {MBITS} Mbit/s?", "rows"),
    Plot("What part of the tensors' bytes is on the wire?", "wire"),
    Plot("How much does a relay pass for each core?", "per_core"),
    Plot("How much of a `bandwidth` is used?", "of_cap"),
    Plot("How long is a request held up when its site is cut off?", "longest"),
]


@dataclass(frozen=True)
class Site:
    server: Triton
    gateway: Gateway
    tap: Relay  # Before the gateway's gRPC port.

    def send(self, target: Address, load: Load) -> Outcome:
        return traffic.send(target, load, [self.server.address])


def start_site(run: Run, *data: Tensors) -> Site:
    server = run.lab.triton(*(each.model for each in data))
    gateway = run.lab.front(server)
    return Site(server, gateway, run.lab.enter_context(Relay(gateway.address.grpc)))


@contextmanager
def relay_to(run: Run, *far: str, flags: tuple[str, ...] = ()) -> Iterator[Gateway]:
    backends = [f"--backend=site-{number}={address}" for number, address in enumerate(far)]
    with Gateway(run.lab.path("relay"), flags=[*backends, *flags]) as relay:
        relay.await_ready()
        yield relay


def measure_wire(run: Run, case: str, site: Site, data: Tensors) -> None:
    name, tap = data.model.name, site.tap
    with relay_to(run, tap.address) as relay:
        for _, subject, protocol in run.rounds(PROTOCOLS):
            before = tap.sent + tap.received
            load = data.load(protocol=protocol, concurrency=4, count=COUNTED[name])
            outcome = site.send(relay.address, load)
            plain = outcome.report["requests"] * data.request_bytes
            run.record(case, subject, outcome, wire=(tap.sent + tap.received - before) / plain)
    for subject in PROTOCOLS:
        run.result.check(case, "wire", subject, Target("at most", MOST_ON_WIRE[name]))


def measure_path(run: Run, case: str, site: Site, data: Tensors) -> None:
    name, seconds = data.model.name, run.seconds(PATH_SECONDS)
    plain = data.load(concurrency=IN_FLIGHT[name])
    with (
        Wan(run.lab.path("wan"), site.tap.address, ROUND_TRIP_MS, mbits=MBITS) as wan,
        relay_to(run, wan.address) as relay,
    ):
        far = replace(site.gateway.address, grpc=wan.address)

        # A path delivers large requests in bursts, so a count is timed to its last reply.
        def counted(target: Address, load: Load, rate: float | None = None) -> tuple[Address, Load]:
            pilot = replace(load, count=2 * IN_FLIGHT[name])
            rate = rate or site.send(target, pilot).report["requests_per_second"]
            count = max(2, round(seconds * rate))
            return target, replace(load, count=count, concurrency=min(count, IN_FLIGHT[name]))

        # The relay's first requests open its connections and windows.
        counted(relay.address, plain)
        subjects = {
            DIRECT: counted(far, plain, 1e6 * MBITS / 8 / data.request_bytes),
            DEFLATE: counted(far, replace(plain, compression="deflate")),
            RELAY: counted(relay.address, plain),
        }
        for _, subject, (target, load) in run.rounds(subjects):
            before = site.tap.sent
            outcome = site.send(target, load)
            report = outcome.report
            each_mbits = 8e-6 * (site.tap.sent - before) / report["requests"]
            mbits = each_mbits * report["requests_per_second"]
            run.record(case, subject, outcome, rows=report["items_per_second"], mbits=mbits)
    run.result.compare(case, "rows", RELAY, DIRECT, SPEED_UP[name])
    run.result.compare(case, "rows", RELAY, DEFLATE)


def measure_cpu(run: Run, case: str, site: Site, data: Tensors) -> None:
    load = data.load(concurrency=IN_FLIGHT[EVENTS], seconds=run.seconds(CPU_SECONDS))
    with relay_to(run, site.gateway.address.grpc) as relay:
        site.send(relay.address, replace(load, seconds=WARMUP))
        for _, subject, protocol in run.rounds(PROTOCOLS):
            meter = CpuMeter(relay.pid)
            outcome = site.send(relay.address, replace(load, protocol=protocol))
            passed = outcome.report["requests"] * data.request_bytes
            run.record(case, subject, outcome, per_core=passed / meter.microseconds())
    for subject in PROTOCOLS:
        run.result.check(case, "per_core", subject, Target("at least", 300))


def measure_cap(run: Run, case: str, site: Site, data: dict[str, Tensors]) -> None:
    seconds, tap = run.seconds(CAP_SECONDS), site.tap
    subjects = {name: data[name] for name in (EVENTS, RANDOM)}
    with (
        Wan(run.lab.path("wan"), tap.address, ROUND_TRIP_MS) as wan,
        relay_to(run, wan.address, flags=(f"--bandwidth={MBITS}Mbit/s",)) as relay,
    ):
        for _, name, each in run.rounds(subjects):
            load = each.load(concurrency=IN_FLIGHT[name], seconds=seconds + WARMUP)
            ledger = Ledger([site.server.address], name)
            call = run.lab.background(traffic.generate, relay.address, load)
            wait_until(ledger.served, "the load to begin")
            time.sleep(WARMUP / 3)
            began, before = time.monotonic(), tap.sent
            time.sleep(seconds)
            mbits = 8e-6 * (tap.sent - before) / (time.monotonic() - began)
            outcome = ledger.confirm(call.result())
            run.record(case, name, outcome, mbits=mbits, of_cap=100 * mbits / MBITS)
    for name in subjects:
        run.result.check(case, "of_cap", name, Target("at most", 108, every_repeat=True))
        run.result.check(case, "of_cap", name, Target("at least", 85))


def cut_under_load(run: Run, sites: list[Site], data: Tensors, cut: signal.Signals) -> Outcome:
    # A fixed count, so that every request is waited for, however late.
    load = data.load(concurrency=IN_FLIGHT[EVENTS], count=CUT_REQUESTS, timeout=TIMEOUT)
    with ExitStack() as stack:
        paths = [
            stack.enter_context(Wan(run.lab.path("wan"), site.gateway.address.grpc, ROUND_TRIP_MS))
            for site in sites
        ]
        relay = stack.enter_context(relay_to(run, *(path.address for path in paths)))
        wait_until(lambda: relay.metric("tidegate_backend_up") == len(sites), "both sites")
        ledger = Ledger([site.server.address for site in sites], load.model)
        call = run.lab.background(traffic.generate, relay.address, load)
        wait_until(lambda: call.done() or ledger.served() >= CUT_REQUESTS // 3, "a third of it")
        busier = max(
            paths, key=lambda x: relay.metric("tidegate_backend_in_flight", backend=x.address)
        )
        if call.done():
            raise RuntimeError(f"the load ended before the cut: {call.result()['errors']}")
        busier.signal(cut)
        return ledger.confirm(call.result())


def measure_cut(run: Run, case: str, site: Site, data: Tensors) -> None:
    sites = [site, start_site(run, data)]
    for _, subject, cut in run.rounds(CUTS):
        outcome = cut_under_load(run, sites, data, cut)
        run.record(case, subject, outcome, longest=outcome.latency_ms("max") / 1000)
    for subject in CUTS:
        run.result.check(case, "longest", subject, Target("at most", 5, every_repeat=True))


def add_options(parser: argparse.ArgumentParser) -> None:
    about = f"holds {', '.join(tensors.FILES.values())}; default: made-up sparse tensors"
    add = parser.add_argument_group("link").add_argument
    add("--tensors", type=tensors.folder, metavar="FOLDER", help=about)


def measure(run: Run) -> None:
    result, data = run.result, tensors.prepare(run.lab, run.options.tensors)
    sizes = ", ".join(f"{name} ({x.rows} in {x.request_bytes:,} bytes)" for name, x in data.items())
    result.method = f"""
        loadgen calls a relay, which is `tidegate serve --backend` with no file. The far gateway has
        default settings, and there is no TLS. The requests are of {sizes}.
        Subjects alternate, {run.repeats} times. A separate TCP relay before the far gateway counts
        the bytes on the wire, without TCP's own headers.

        {tensors.REAL if run.options.tensors else tensors.MADE_UP}

        The `path` cases cross `testbed wan` at {MBITS} Mbit/s with a round trip of {ROUND_TRIP_MS}
        ms, over gRPC. That path has no loss and no congestion window. The client calls the far
        gateway directly, does so with its own deflate, or calls the relay. It sends as many
        requests as take about {run.seconds(PATH_SECONDS):g} s, and is timed to the last reply.
        Where the path is not full, look to the machine, which runs all of these programs.

        The `wire` cases divide all bytes of the link, both ways, by those of the requests' tensors.
        A reply has one number for each row, so a model with large outputs would give other figures.

        `cpu` divides the events' bytes by the time that all the relay's threads ran, over
        {run.seconds(CPU_SECONDS):g} s on loopback.

        In `bandwidth` the relay has `--bandwidth {MBITS}Mbit/s`, on a path of {ROUND_TRIP_MS} ms
        that has no limit. What it sends is counted for {run.seconds(CAP_SECONDS):g} s of a backlog.

        In `cut` a new relay sends {CUT_REQUESTS} events, {IN_FLIGHT[EVENTS]} at a time, to two
        sites that are each {ROUND_TRIP_MS} ms away. A third of the way through, the path to the
        busier one falls silent, or its connections are reset. A request fails after {TIMEOUT} s."""
    result.columns = {
        "rows": "Rows/s",
        "mbits": "Sent, Mbit/s",
        "wire": "Wire / tensors",
        "per_core": "MB/s for each core",
        "of_cap": "Of the cap, %",
        "longest": "Longest latency, s",
        "failed": "Failed",
    }
    result.plots = PLOTS

    site = start_site(run, *data.values())
    run.uses_triton(site.server, "with models that answer at once; the paths are emulated")
    cases = {
        **{f"path-{name}": partial(measure_path, data=data[name]) for name in SPEED_UP},
        **{f"wire-{name}": partial(measure_wire, data=data[name]) for name in MOST_ON_WIRE},
        "cpu": partial(measure_cpu, data=data[EVENTS]),
        "bandwidth": partial(measure_cap, data=data),
        "cut": partial(measure_cut, data=data[EVENTS]),
    }
    for case in run.cases:
        cases[case](run, case, site)
        subjects = [subject for known, subject in result.measured() if known == case]
        result.check_failures(case, [case], subjects)


CASES = [
    *(f"path-{name}" for name in SPEED_UP),
    *(f"wire-{name}" for name in MOST_ON_WIRE),
    *("cpu", "bandwidth", "cut"),
]
BENCHMARK = Benchmark(
    "link", "what a relay gains on a narrow path", measure, CASES, add_options=add_options
)

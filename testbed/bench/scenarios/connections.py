"""What many connections, many servers and large compressed bodies cost a small request."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from bench import encoded, hops, traffic, usage
from bench.crowd import BURST, Crowd
from bench.drivers import H2load, Work
from bench.hops import CALLER, MODEL, PROXIES, TENANT
from bench.result import GATEWAY, Figure, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Ledger, Load
from harness.address import Address
from harness.credentials import Credentials
from harness.gateway import Gateway, one_pool
from harness.generators import Protocol
from harness.waiting import wait_until

SIZE, RATE = 1_000, 4_000
FEW_CONNECTIONS, FEW_SERVERS = 100, 3
IDLE_SECONDS = 1
LARGE, SMALL_RATE = 30_000_000, 500
ALONE, BESIDE_PLAIN, BESIDE_DEFLATED = "alone", "beside uncompressed", "beside deflated"
BULK = Credentials(token="token-of-the-bulk-tenant")
RISE = Target("at most", 1.2)


def many_connections(run: Run) -> int:
    return 1_000 if run.quick else 10_000


def many_servers(run: Run) -> int:
    return 20 if run.quick else 200


def crowd(target: Address, protocol: Protocol) -> Crowd:
    request = encoded.request(MODEL, protocol, SIZE)
    return Crowd(target, protocol, replace(request, headers={**request.headers, **CALLER.headers}))


def idle(run: Run, case: str, protocol: Protocol) -> None:
    server, count = hops.emulator(run).address, many_connections(run)
    subjects = hops.chosen(run, PROXIES)
    for name in subjects:
        with hops.start(run, server, protocol, [name]) as started:
            hop = started[name]
            assert hop.process is not None
            with crowd(hop.address, protocol) as clients:
                # What the first requests allocate is not the connections' doing.
                clients.grow(FEW_CONNECTIONS)
                ledger, before = Ledger([server], MODEL), usage.resident_bytes(hop.process.pid)
                outcome = ledger.confirm(clients.grow(count))
                time.sleep(IDLE_SECONDS)
                grown = usage.resident_bytes(hop.process.pid) - before
                clients.check_open()
        hops.record(run, case, name, outcome, idle_kb=grown / count / 1e3)
    if GATEWAY in subjects:
        run.result.check(case, "idle_kb", GATEWAY, Target("at most", 30))


def rise(
    run: Run, case: str, protocol: Protocol, setups: Mapping[str, tuple[int, Sequence[Address]]]
) -> None:
    """Compares two gateways, each with its number of connections and its servers."""
    with ExitStack() as stack:
        subjects: dict[str, tuple[Gateway, Crowd, Sequence[Address]]] = {}
        for name, (connections, servers) in setups.items():
            gateway = stack.enter_context(hops.gateway(run, one_pool(*servers)))
            clients = stack.enter_context(crowd(gateway.address, protocol))
            clients.grow(connections)
            clients.send(RATE, 0.5)
            subjects[name] = (gateway, clients, servers)
        for _, name, (gateway, clients, servers) in run.rounds(subjects):
            ledger = Ledger(servers, MODEL)
            meter = usage.CpuMeter(gateway.pid)
            report = clients.send(RATE, run.seconds(2.5))
            cpu_us, rate = meter.microseconds() / report["requests"], report["requests_per_second"]
            values = {"cpu_us": cpu_us, "rate": rate, "servers": ledger.servers_used()}
            hops.record(run, case, name, ledger.confirm(report), **values)
    few, many = setups
    run.result.compare(case, "cpu_us", many, few, RISE)


def more_connections(run: Run, case: str, protocol: Protocol) -> None:
    servers = [hops.emulator(run).address for _ in range(FEW_SERVERS)]
    counts = (FEW_CONNECTIONS, many_connections(run))
    rise(run, case, protocol, {f"{count:,} connections": (count, servers) for count in counts})


def more_servers(run: Run, case: str) -> None:
    counts = (FEW_SERVERS, many_servers(run))
    setups = {
        f"{count} servers": (FEW_CONNECTIONS, [hops.emulator(run).address for _ in range(count)])
        for count in counts
    }
    rise(run, case, "grpc", setups)


def inflation(run: Run, case: str, protocol: Protocol) -> None:
    seconds = run.seconds(1.5)
    # Each kind has its own server, so that they can meet only in the gateway.
    small, large = hops.emulator(run).address, hops.emulator(run).address
    config = {
        "pools": {"small": {"backends": [small.grpc]}, "large": {"backends": [large.grpc]}},
        "tenants": {
            TENANT: {"tokens": [CALLER.token], "pools": ["small"]},
            "bulk": {"tokens": [BULK.token], "pools": ["large"]},
        },
    }
    load = Load(MODEL, shape=f"INPUT:{SIZE // 4}", protocol=protocol, credentials=CALLER)
    load = replace(load, rate=SMALL_RATE, warmup=0.1, seconds=seconds)
    work = Work(MODEL, protocol, LARGE, concurrency=1, window_ms=round(1000 * (seconds + 1)))
    senders = {ALONE: None, BESIDE_PLAIN: H2load(BULK), BESIDE_DEFLATED: H2load(BULK, deflate=True)}
    with hops.gateway(run, config, workers=1) as gateway:
        for _, name, sender in run.rounds(senders):
            bulk = None
            if sender:
                ledger = Ledger([large], MODEL)
                bulk = run.lab.background(sender.send, run, large, work, gateway.address)
                wait_until(ledger.served, "the first large request")
            outcome = traffic.send(gateway.address, load, [small])
            values = {key: outcome.latency_ms(key) for key in ("p50", "p99")}
            if bulk:
                if bulk.done():
                    run.note(f"{case}: in a repeat, the large requests ended before the small.")
                beside = bulk.result().outcome
                if beside.failed:
                    raise RuntimeError(f"{beside.failed} large requests failed")
                values["large_ms"] = 1000 / beside.report["requests_per_second"]
            hops.record(run, case, name, outcome, **values)
    waits, wholes = (run.result.values(case, BESIDE_DEFLATED, key) for key in ("p99", "large_ms"))
    parts = [wait / whole for wait, whole in zip(waits, wholes, strict=True)]
    name = "p99 beside deflated / the time of a large request"
    run.result.figures.append(Figure(case, name, parts, Target("at most", 0.25)))
    run.result.compare(case, "p99", BESIDE_DEFLATED, BESIDE_PLAIN)


CASES: dict[str, Callable[[Run, str], None]] = {
    "idle-grpc": partial(idle, protocol="grpc"),
    "idle-http": partial(idle, protocol="http"),
    "busy-grpc": partial(more_connections, protocol="grpc"),
    "busy-http": partial(more_connections, protocol="http"),
    "inflating-grpc": partial(inflation, protocol="grpc"),
    "inflating-http": partial(inflation, protocol="http"),
    # Last, since its servers stay to the end of the run.
    "servers": more_servers,
}
BUSY = [name for name in CASES if name.startswith("busy")]
PLOTS = [
    Plot("How much memory does an idle connection take?", "idle_kb"),
    Plot("Does a request cost more among many connections?", "cpu_us", cases=BUSY),
    Plot("Or with many servers?", "cpu_us", cases=["servers"]),
    Plot("Does inflating large bodies delay small requests?", "p99"),
]


def measure(run: Run) -> None:
    result = run.result
    result.servers = "emulated, answering at once"
    result.method = f"""
        Subjects alternate, {run.repeats} times. {hops.SETTINGS}

        `idle`: a new proxy with {run.options.workers} worker(s) gets {FEW_CONNECTIONS} connections,
        and then {many_connections(run):,} more. Each sends one request of 1 kB and stays open. The
        figure is the growth of resident memory for each after {IDLE_SECONDS} s of rest, without the
        kernel's sockets. It hardly varies, and is measured once. After a larger request, a
        connection to the gateway keeps a read buffer of up to 256 KiB, or 64 KiB for HTTP.

        `busy` and `servers`: the gateway gets {RATE:,} requests of 1 kB a second, in even bursts of
        {BURST}, on all connections in rotation. `busy` has {FEW_SERVERS} servers, and `servers` has
        {FEW_CONNECTIONS} gRPC connections. The CPU time includes the gateway's probing of its
        servers, which weighs less at higher rates.

        `inflating`: the gateway has one worker, so that requests cannot avoid each other. Requests
        of 1 kB arrive at random, {SMALL_RATE} a second. Another tenant sends one request of
        {LARGE // 10**6} MB after the other to a server of its own. If inflating one stalled the
        others, their p99 would be near the time of a large request, and far above what it is beside
        uncompressed ones. Both include the wait for a core, which the senders and servers share."""
    result.columns = {
        "idle_kb": "kB per connection",
        "cpu_us": "CPU per request, µs",
        "rate": "Requests/s",
        "servers": "Servers used",
        "p50": "p50, ms",
        "p99": "p99, ms",
        "large_ms": "A large request, ms",
        "failed": "Failed",
    }
    result.plots = PLOTS
    for case in run.cases:
        CASES[case](run, case)
    hops.check_failures(run)


BENCHMARK = Benchmark(
    "connections", "many connections, many servers, and large bodies", measure, list(CASES)
)

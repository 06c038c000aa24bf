"""What it costs to reach a server through `tidegate join`, and a thousand nodes at one gateway."""

import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache

from bench import traffic, usage
from bench.result import NO_FAILURES, Plot, Target
from bench.run import Benchmark, Run
from bench.traffic import Load
from bench.usage import CpuMeter
from harness import files, models
from harness.address import Address, free_address
from harness.admin import Admin
from harness.credentials import NOBODY
from harness.emulator import Emulator
from harness.gateway import Gateway
from harness.node import Node
from harness.pki import Authority
from harness.triton import Triton
from harness.waiting import wait_until

DIALLED, JOINED = "dialled", "joined"
POOL, TOKEN = "batch", "node-5b1e7c09a3d84f62"
WARMUP = 0.5

BUSY = models.sleeper("busy", fixed_ms=5, row_ms=1, width=256, max_batch_size=16)
BUSY_IN_FLIGHT, BUSY_SECONDS = 64, 4

INSTANT = models.sleeper("instant", fixed_ms=0, width=-1)
SIZES = {"cpu-1kB": 1_000, "cpu-3MB": 3_000_000}
# A timed run would end with requests that have cost something and are not counted.
COUNTS, CPU_IN_FLIGHT = {"cpu-1kB": 4000, "cpu-3MB": 160}, 16

NODES, QUICK_NODES, EMULATORS, REQUESTS = 1000, 50, 4, 200
ROUNDS = ("round 1", "round 2")
LONGEST_STEP, SETTLE_SECONDS, POLL_SECONDS = 45, 20, 0.25
MIB, MOST_KEPT_MIB = 2**20, 16

PLOTS = [
    Plot("How much does a GPU-bound model serve?", "rate", cases=["throughput"]),
    Plot("What does a request cost, in the gateway and the node together?", "cpu_us"),
    Plot("How much memory does the gateway keep when its nodes have left?", "kept_mib"),
]


class Door:
    """A gateway with a pool that only has nodes. Its join port stays the same over a restart."""

    def __init__(self, run: Run) -> None:
        self._lab, listen = run.lab, free_address().grpc
        authority = Authority(run.lab.path("pki"), "/CN=Benchmark CA")
        pair = authority.issue("/CN=gateway")
        token = files.replace(run.lab.path("token"), TOKEN)
        config = {
            "join": {"listen": listen, "tls": {"certificate": pair.certificate, "key": pair.key}},
            "pools": {POOL: {"join": {"token_files": [token]}}},
        }
        self.gateway = Gateway(run.lab.path("gateway"), config)
        self._flags = [
            f"--gateway={listen}",
            f"--pool={POOL}",
            f"--token-file={token}",
            f"--ca={authority.certificate}",
        ]

    def node(self, server: Address) -> Node:
        return Node(self._lab.path("node"), [*self._flags, f"--triton={server.grpc}"])

    def await_only(self, count: int) -> None:
        """Until it has this many servers, and all are up."""

        def has_them() -> bool:
            time.sleep(POLL_SECONDS)
            return list(Admin(self.gateway, NOBODY).backend_states().values()) == ["up"] * count

        wait_until(has_them, f"the gateway to have {count} nodes", LONGEST_STEP)

    def use(self) -> tuple[float, int]:
        """The gateway's memory in MiB, and its descriptors."""
        return usage.resident_bytes(self.gateway.pid) / MIB, usage.descriptors(self.gateway.pid)


@contextmanager
def both_ways(
    run: Run, server: Triton, load: Load
) -> Iterator[dict[str, tuple[Gateway, Node | None]]]:
    """Two warm gateways before one server."""
    door, warmup = Door(run), replace(load, seconds=None, warmup=0, count=load.concurrency)
    with (
        Gateway(run.lab.path("gateway"), flags=[f"--backend={server.address.grpc}"]) as plain,
        door.gateway,
        door.node(server.address) as node,
    ):
        for gateway in (plain, door.gateway):
            gateway.await_ready()
            traffic.send(gateway.address, warmup, [server.address])
        yield {DIALLED: (plain, None), JOINED: (door.gateway, node)}


def measure_throughput(run: Run, case: str, server: Triton) -> None:
    seconds = run.seconds(BUSY_SECONDS)
    load = Load(BUSY.name, concurrency=BUSY_IN_FLIGHT, seconds=seconds, warmup=WARMUP)
    with both_ways(run, server, load) as ways:
        for _, subject, (gateway, _) in run.rounds(ways):
            outcome = traffic.send(gateway.address, load, [server.address])
            run.record(case, subject, outcome, rate=outcome.report["requests_per_second"])
    run.result.compare(case, "rate", JOINED, DIALLED, Target("at least", 0.9))


def measure_cpu(run: Run, case: str, server: Triton) -> None:
    shape, count = f"INPUT:{SIZES[case] // 4}", COUNTS[case] // (10 if run.quick else 1)
    load = Load(INSTANT.name, shape=shape, concurrency=CPU_IN_FLIGHT, count=count)
    with both_ways(run, server, load) as ways:
        for _, subject, (gateway, node) in run.rounds(ways):
            parts = {"gateway_us": gateway, "node_us": node}
            meters = {key: CpuMeter(part.pid) for key, part in parts.items() if part}
            outcome = traffic.send(gateway.address, load, [server.address])
            report = outcome.report
            costs = {key: each.microseconds() / report["requests"] for key, each in meters.items()}
            rate = report["requests_per_second"]
            run.record(case, subject, outcome, rate=rate, cpu_us=sum(costs.values()), **costs)
    run.result.compare(case, "cpu_us", JOINED, DIALLED)


def dismiss(nodes: list[Node]) -> int:
    """Returns how many did not exit with 0 in time."""
    for node in nodes:
        node.signal(signal.SIGTERM)
    deadline, clean = time.monotonic() + LONGEST_STEP, 0
    for node in nodes:
        with suppress(subprocess.TimeoutExpired):
            clean += node.wait(max(0, deadline - time.monotonic())) == 0
    return len(nodes) - clean


def measure_crowd(run: Run, case: str, count: int) -> None:
    door, values = Door(run), dict[str, float]()

    @contextmanager
    def timed(key: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        values[key] = time.monotonic() - began

    with ExitStack() as stack:
        emulators = (Emulator(run.lab.path("emulator"), models=["echo"]) for _ in range(EMULATORS))
        servers = [stack.enter_context(emulator).address for emulator in emulators]
        gateway = stack.enter_context(door.gateway)
        door.await_only(0)
        time.sleep(1)
        mib_before, files_before = door.use()
        for subject in ROUNDS:
            values.clear()
            with ExitStack() as crowd:
                with timed("join_s"):
                    waiting = (door.node(servers[each % EMULATORS]) for each in range(count))
                    nodes = [crowd.enter_context(node) for node in waiting]
                    door.await_only(count)
                readings = [door.use()]
                if subject == ROUNDS[0]:
                    with timed("back_s"):
                        gateway.signal(signal.SIGTERM)
                        gateway.wait(LONGEST_STEP)
                        gateway.start()
                        door.await_only(count)
                    readings.append(door.use())
                load = Load("echo", shape="INPUT:250", concurrency=8, count=REQUESTS, timeout=20)
                outcome = traffic.send(gateway.address, load, servers)
                readings.append(door.use())
                with timed("leave_s"):
                    values["unclean"] = dismiss(nodes)
                    door.await_only(0)
            time.sleep(SETTLE_SECONDS)
            mib, files_after = door.use()
            values.update(
                mib_before=mib_before,
                mib_peak=max(reading[0] for reading in readings),
                mib_after=mib,
                kept_mib=mib - mib_before,
                files_before=files_before,
                files_peak=max(reading[1] for reading in readings),
                files_after=files_after,
                kept_files=files_after - files_before,
            )
            run.record(case, subject, outcome, **values)
    for subject in ROUNDS:
        run.result.check(case, "unclean", subject, NO_FAILURES)
        run.result.check(case, "kept_files", subject, Target("at most", 0))
        run.result.check(case, "kept_mib", subject, Target("at most", MOST_KEPT_MIB))


def measure(run: Run) -> None:
    result, count = run.result, QUICK_NODES if run.quick else NODES
    result.method = f"""
        One gateway dials a server in the clear. Another reaches the same server through `tidegate
        join --triton`, with TLS and a token. All have default settings and are on loopback. loadgen
        calls each over gRPC, and they alternate {run.repeats} times.

        In `throughput` a batch of up to 16 rows of 1 kB takes a pretend GPU 5 ms, and 1 ms more for
        each row. {BUSY_IN_FLIGHT} requests of one row are in flight for
        {run.seconds(BUSY_SECONDS):g} s.

        In the `cpu` cases {COUNTS["cpu-1kB"]:,} small or {COUNTS["cpu-3MB"]} large requests go,
        {CPU_IN_FLIGHT} at a time, to a model that sums them. The cost is the time that all threads
        of the gateway and of the node ran, divided by the replies. The tensors are random FP32
        numbers between 0 and 1, which hardly compress. Data that does compress shifts the cost from
        TLS to zstd, and would give other figures.

        In `thousand`, {count:,} real `tidegate join` processes share {EMULATORS} emulated servers.
        They are started one after another, which the time to join includes. In the first round the
        gateway is then stopped and started, and is timed from its SIGTERM until all are up again.
        They serve {REQUESTS} requests, and all get SIGTERM. The second round has new nodes at that
        same gateway, so a leak would add to what the first left, and what the allocator keeps
        would not. "Before" is the idle gateway ahead of the first round, and "after" is
        {SETTLE_SECONDS} s after the last node has gone. The peak is the highest of the readings
        with all nodes up. Memory is resident, without the pages of files. This case runs once."""
    result.columns = {
        "rate": "Requests/s",
        "cpu_us": "CPU per request, µs",
        "gateway_us": "In the gateway, µs",
        "node_us": "In the node, µs",
        "join_s": "All joined, s",
        "back_s": "All back, s",
        "leave_s": "All left, s",
        "mib_before": "MiB before",
        "mib_peak": "MiB at the peak",
        "mib_after": "MiB after",
        "kept_mib": "MiB kept",
        "files_before": "Descriptors before",
        "files_peak": "Descriptors at the peak",
        "files_after": "Descriptors after",
        "kept_files": "Descriptors kept",
        "unclean": "Nodes that did not exit with 0",
        "failed": "Failed",
    }
    result.plots = PLOTS

    @cache
    def triton() -> Triton:
        server = run.lab.triton(BUSY, INSTANT)
        run.uses_triton(server, "with a model that sleeps in place of a GPU, and one that does not")
        return server

    for case in run.cases:
        if case == "thousand":
            if triton.cache_info().currsize:
                triton().kill()
            measure_crowd(run, case, count)
            result.servers = "; ".join(filter(None, (result.servers, "emulated in `thousand`")))
        else:
            (measure_cpu if case in SIZES else measure_throughput)(run, case, triton())
        subjects = [subject for known, subject in result.measured() if known == case]
        result.check_failures(case, [case], subjects)


BENCHMARK = Benchmark(
    "join",
    "what a joined node costs, and a thousand of them",
    measure,
    ["throughput", *SIZES, "thousand"],
)

"""Resident memory once a burst of bodies that inflate past the limit is over."""

import gzip
import time

from bench import hops, usage
from bench.result import GATEWAY, Plot, Target
from bench.run import Benchmark, Run
from harness.gateway import one_pool
from harness.web import fetch

MIB = 2**20
BODIES, SILENCE_SECONDS = 32, 5


def measure(run: Run) -> None:
    result, limit = run.result, 16 if run.quick else 256
    result.servers = "emulated; no request reaches it"
    result.method = f"""
        {BODIES} connections each send a gzip body that inflates past the limit of {limit} MiB, and
        are refused. The gateway's peak resident memory is then compared with what it has after
        {SILENCE_SECONDS} s of silence. Each of the {run.repeats} repeats has a new gateway."""
    result.columns = {"peak": "Peak, MiB", "after": "Afterwards, MiB", "ratio": "Afterwards / peak"}
    result.plots = [Plot("How much memory stays after the burst?", "after")]

    body, headers = gzip.compress(bytes((limit + 1) * MIB)), {"Content-Encoding": "gzip"}
    config = {**one_pool(hops.emulator(run).address), "limits": {"message_size": f"{limit}MiB"}}
    for _ in range(run.repeats):
        gateway = run.lab.gateway(config)
        request = (gateway.address.http, "POST", f"/v2/models/{hops.MODEL}/infer", body, headers)
        calls = [run.lab.background(fetch, *request) for _ in range(BODIES)]
        if any(b"limits.message_size" not in call.result().body for call in calls):
            raise RuntimeError("a body was not refused for its size")
        time.sleep(SILENCE_SECONDS)
        peak, after = usage.peak_resident_bytes(gateway.pid), usage.resident_bytes(gateway.pid)
        gateway.kill()
        values = {"peak": peak / MIB, "after": after / MIB, "ratio": after / peak}
        result.record("http", GATEWAY, None, **values)
    result.check("http", "ratio", GATEWAY, Target("at most", 0.1, every_repeat=True))


BENCHMARK = Benchmark("aftermath", "resident memory after bodies that inflate", measure, repeats=2)

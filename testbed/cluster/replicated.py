"""Steps that the tests of replicas share."""

import time

from harness import models
from harness.admin import Admin
from harness.gateway import ANY_PORTS, one_pool
from harness.loadgen import Loadgen
from harness.waiting import wait_until

# Five exchanges of reports, and then the time that is measured.
SETTLE, MEASURE = 1.0, 2.0
# Shares hold only once the replicas see the pool full, which can take fresh ones over 3 s.
MEASURE_SHARES = 6.0


class Servers:
    """`sleeper` costs 10 ms a row. `batcher` gains from batches, so it earns a deep window."""

    def __init__(self, lab):
        self._logs = [lab.path("batches") for _ in range(2)]
        self.tritons = [
            lab.triton(
                models.sleeper(fixed_ms=0, row_ms=10, max_batch_size=4, log=log),
                models.sleeper("batcher", fixed_ms=40, row_ms=1, max_batch_size=8, log=log),
                models.accumulator(),
            )
            for log in self._logs
        ]
        self.config = one_pool(*(server.address for server in self.tritons))

    def gpus(self, *tenants, seconds=MEASURE):
        """What each uses from SETTLE seconds on. A request's id starts with its tenant."""
        start = time.monotonic() + SETTLE
        end = start + seconds

        def batches():
            return [batch for log in self._logs for batch in models.read_batches(log)]

        time.sleep(SETTLE + seconds)
        wait_until(lambda: any(x["start"] > end for x in batches()), "a batch after the end")
        used = dict.fromkeys(tenants, 0.0)
        for batch in batches():
            inside = min(end, batch["start"] + batch["seconds"]) - max(start, batch["start"])
            for request, rows in zip(batch["ids"], batch["rows"], strict=True):
                if inside > 0:
                    used[request.partition("-")[0]] += inside * rows / sum(batch["rows"]) / seconds
        return used

    def requests_inside(self):
        """The mean number of `batcher`'s requests in the servers, by Little's law."""

        def reading():
            entries = [entry for x in self.tritons for entry in x.statistics("batcher")]
            spent = sum(entry["inference_stats"]["success"]["ns"] for entry in entries)
            return spent / 1e9, time.monotonic()

        time.sleep(SETTLE)
        before, start = reading()
        time.sleep(MEASURE / 2)
        after, end = reading()
        return (after - before) / (end - start)


def configuration(servers, **tenants):
    """Each tenant has an endpoint of its own name."""
    endpoints = {name: {**ANY_PORTS, "tenant": name} for name in tenants}
    return {**servers.config, **({"endpoints": endpoints, "tenants": tenants} if tenants else {})}


def start_flood(lab, gateway, tenant, model="sleeper", in_flight=24):
    """Returns once the tenant has a backlog at this replica."""
    flags = ["-i", "grpc", "-u", gateway.endpoints[tenant].grpc, "-m", model]
    load = [f"--concurrency-range={in_flight}", "--duration=250s", f"--id-prefix={tenant}-"]
    process = lab.enter_context(Loadgen(lab.path("loadgen"), ["run", *flags, *load]))
    process.wait_for(lambda: gateway.metric("tidegate_tenant_waiting", tenant=tenant), "a wait")
    return process


def await_everywhere(gateways, condition, what):
    wait_until(lambda: all(condition(Admin(gateway)) for gateway in gateways), what)

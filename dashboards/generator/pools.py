"""The dashboard of pools, their servers and their GPUs."""

from generator.parts import Dashboard, Panel, Variable, stat
from generator.queries import (
    gateway,
    highest,
    once,
    rate,
    ratio,
    select,
    total,
    which_gateway,
)


def pools() -> Dashboard:
    def pool(name: str) -> str:
        return gateway(name, "pool")

    def server(name: str) -> str:
        return gateway(name, "pool", "backend")

    def triton(name: str) -> str:
        return select(f"nv_{name}", "job", "pool", "backend")

    def each_gpu(name: str) -> str:
        return highest(triton(f"gpu_{name}"), "backend, gpu_uuid")

    def each_server(name: str) -> str:
        return once(rate(triton(f"inference_{name}")), lane, "backend")

    lane, gpu = "backend, model, version", "{{backend}} {{gpu_uuid}}"
    up = highest(server("backend_up"), "backend")
    headline = [
        stat("Servers up", "short", "Those that a replica finds taking work.", total(up)),
        stat(
            "Servers down",
            "short",
            "Still in their pool, but no replica finds them taking work.",
            total(f"1 - {up}"),
            red_from=1,
        ),
        stat("GPUs", "short", "Of the servers that take work.", once(pool("pool_gpus"), "pool")),
        stat("GPUs in use", "short", "Over the last second.", total(pool("pool_gpus_in_use"))),
        stat(
            "Power",
            "watt",
            "Drawn by the GPUs, as their servers report it.",
            total(each_gpu("power_usage")),
        ),
        stat(
            "Failing lookups",
            "short",
            "Pools whose last good set of servers stands in for a failed discovery.",
            once(pool("discovery_failing"), "pool"),
            red_from=1,
        ),
    ]
    scaling = [
        Panel(
            "Supply and demand",
            "short",
            "In GPUs. Demand is what a pool should scale to, without work that waits on a cap.",
            {
                "{{pool}} has": highest(pool("pool_gpus"), "pool"),
                "{{pool}} uses": total(pool("pool_gpus_in_use"), "pool"),
                "{{pool}} demands": total(pool("pool_gpus_demanded"), "pool"),
            },
        ),
        Panel(
            "Requests by server",
            "reqps",
            "Attempts that the gateway sent. A faster server should get more.",
            {"{{backend}}": total(rate(server("backend_requests_total")), "backend")},
            "stacked",
        ),
    ]
    gpus = [
        Panel(
            "GPU utilization",
            "percentunit",
            "As each server reports it, so it includes work that bypasses the gateway.",
            {gpu: each_gpu("utilization")},
        ),
        Panel(
            "GPU memory",
            "percentunit",
            "The used part of each GPU's memory.",
            {gpu: ratio(each_gpu("memory_used_bytes"), each_gpu("memory_total_bytes"))},
        ),
        Panel("GPU power", "watt", "Drawn by each GPU.", {gpu: each_gpu("power_usage")}),
    ]
    work = [
        Panel(
            "Rows served",
            "rowsps",
            "By each server's own count.",
            {"{{backend}}": each_server("count")},
            "stacked",
        ),
        Panel(
            "Rows in a batch",
            "short",
            "The mean over each server's models.",
            {"{{backend}}": ratio(each_server("count"), each_server("exec_count"))},
        ),
        Panel(
            "Queue time in the server",
            "µs",
            "The mean. It should stay near a batch's length, because backlogs wait in the gateway.",
            {
                "{{backend}}": ratio(
                    each_server("queue_duration_us"), each_server("request_success")
                )
            },
        ),
    ]
    learned = [
        Panel(
            "Learned speed",
            "rowsps",
            "What the gateway expects of a server at full load, averaged over the replicas.",
            {
                "{{backend}} {{model}} {{version}}": (
                    f"avg by ({lane}) ({server('backend_rows_per_second')})"
                )
            },
        ),
        Panel(
            "In flight",
            "short",
            "Requests that a server has and has not yet answered.",
            {"{{backend}}": total(server("backend_in_flight"), "backend")},
        ),
        Panel(
            "Sick servers",
            "bool_yes_no",
            "Out of service at some replica after a CUDA error. Only a restart cures that.",
            {"{{backend}}": highest(server("backend_sick"), "backend")},
        ),
        Panel(
            "Ejected models",
            "short",
            "Model versions that some replica avoids on this server, because they hang or fail.",
            {"{{backend}}": once(server("backend_ejected"), lane, "backend")},
        ),
    ]
    return Dashboard(
        "pools",
        "Pools and GPUs",
        "Supply and demand of each pool, and what its servers and GPUs do.",
        [
            *which_gateway(),
            Variable("pool", gateway("pool_gpus")),
            Variable("backend", pool("backend_up")),
        ],
        [headline, scaling, gpus, work, learned],
    )

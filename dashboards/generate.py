"""Writes the Grafana dashboards: `python3 dashboards/generate.py [FOLDER]`.

Every gateway replica is scraped. What a replica did itself is summed. What all of them report
alike (limits, GPU counts, the servers' `nv_*` series) goes through `max` first.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
NAMESPACE = 'namespace=~"$namespace"'


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    description: str
    queries: Mapping[str, str]  # By legend.
    kind: Literal["timeseries", "stacked", "stat", "bargauge"] = "timeseries"
    red_from: float | None = None


@dataclass(frozen=True)
class Variable:
    """The values of a label on a series. Unless it is `single`, it starts at "All"."""

    label: str
    series: str
    single: bool = False


@dataclass(frozen=True)
class Dashboard:
    name: str
    title: str
    description: str
    variables: Sequence[Variable]
    rows: Sequence[Sequence[Panel]]
    span: str = "1h"


def stat(
    title: str, unit: str, description: str, query: str, red_from: float | None = None
) -> Panel:
    return Panel(title, unit, description, {title: query}, "stat", red_from)


def select(name: str, *variables: str, where: str = "") -> str:
    """A series, narrowed to the chosen values of these variables."""
    matchers = [NAMESPACE, *(f'{label}=~"${label}"' for label in variables), where]
    return f"{name}{{{', '.join(filter(None, matchers))}}}"


def gateway(name: str, *variables: str, where: str = "") -> str:
    return select(f"tidegate_{name}", "job", *variables, where=where)


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def increase(series: str) -> str:
    return f"increase({series}[$__range])"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def highest(expression: str, by: str = "") -> str:
    return f"max by ({by}) ({expression})" if by else f"max({expression})"


def once(expression: str, identity: str, by: str = "") -> str:
    """Adds up things that every replica reports, counting each `identity` once."""
    return total(highest(expression, identity), by)


def ratio(part: str, whole: str) -> str:
    """Leaves a gap where the whole is zero."""
    return f"{part} / ({whole} > 0)"


def quantile(level: float, buckets: str, by: str = "") -> str:
    return f"histogram_quantile({level}, {total(rate(buckets), f'le, {by}' if by else 'le')})"


def percentiles(buckets: str) -> dict[str, str]:
    return {f"p{level}": quantile(level / 100, buckets) for level in (50, 90, 99)}


def which_gateway() -> list[Variable]:
    return [
        Variable("namespace", "tidegate_gpus"),
        Variable("job", select("tidegate_gpus"), single=True),
    ]


def service() -> Dashboard:
    requests = rate(gateway("requests_total", "model"))
    failures = rate(gateway("requests_total", "model", where='outcome=~"error|refused"'))
    queue, backend = (gateway(f"{part}_seconds_bucket", "model") for part in ("queue", "backend"))
    in_use, gpus = total(gateway("pool_gpus_in_use")), highest(gateway("gpus"))
    memory = ratio(gateway("memory_used_bytes"), gateway("memory_limit_bytes"))
    headline = [
        stat("Requests", "reqps", "Inference requests that ended, in any way.", total(requests)),
        stat(
            "Failed",
            "percentunit",
            "Requests that ended with a server's error or the gateway's.",
            ratio(total(failures), total(requests)),
            red_from=0.01,
        ),
        stat("Queue time, p99", "s", "The wait in the gateway.", quantile(0.99, queue)),
        stat("GPUs in use", "short", "Over the last second, through all replicas.", in_use),
        stat("GPUs", "short", "Of the servers that are up and not drained.", gpus),
        stat("Replicas", "short", "Gateways that are scraped.", f"count({gateway('gpus')})"),
    ]
    traffic = [
        Panel(
            "Requests by model",
            "reqps",
            "A line without a name is for models that no server has.",
            {"{{model}}": total(requests, "model")},
            "stacked",
        ),
        Panel(
            "Requests by outcome",
            "reqps",
            "`error` is a server's, `refused` is the gateway's, and `cancelled` the client's.",
            {"{{outcome}}": total(requests, "outcome")},
            "stacked",
        ),
        Panel(
            "Requests by replica",
            "reqps",
            "Clients keep their connections, so the replicas need not be level.",
            {"{{instance}}": total(requests, "instance")},
            "stacked",
        ),
    ]
    latency = [
        Panel(
            "Queue time",
            "s",
            "From arrival to the last dispatch. It includes waits at a tenant's cap.",
            percentiles(queue),
        ),
        Panel(
            "Server time by model, p99",
            "s",
            "From dispatch to reply, of successful requests.",
            {"{{model}}": quantile(0.99, backend, "model")},
        ),
        Panel(
            "Near their deadline",
            "reqps",
            "Requests that took over 80% of their `grpc-timeout`, or missed it.",
            {"{{model}}": total(rate(gateway("requests_near_deadline_total", "model")), "model")},
        ),
    ]
    queues = [
        Panel(
            "Waiting requests",
            "short",
            "In the gateway's queues. The tenants' dashboard shows whose they are.",
            {"{{model}}": total(gateway("queue_length", "model"), "model")},
            "stacked",
        ),
        Panel(
            "Servers by model",
            "short",
            "Servers that are up and have the model. Zero is normal if its pools scale from zero.",
            {"{{model}} {{version}}": highest(gateway("model_servers", "model"), "model, version")},
        ),
        Panel(
            "Retries, rescues and migrations",
            "ops",
            "For all models. A rescue copies a request that seems stuck. A migration sends one to "
            "a pool that it does not prefer.",
            {
                "retry: {{reason}}": total(rate(gateway("retries_total")), "reason"),
                "rescue": total(rate(gateway("rescues_total"))),
                "migration": total(rate(gateway("migrations_total"))),
            },
        ),
    ]
    process = [
        Panel(
            "Connections",
            "short",
            "Open client connections of each replica.",
            {"{{instance}}": total(gateway("connections"), "instance")},
        ),
        Panel(
            "Memory budget",
            "percentunit",
            "The part of `limits.memory` that is charged. At 100% a replica stops reading bodies.",
            {"{{instance}}": memory},
        ),
        Panel(
            "Turned away",
            "ops",
            "Calls with a missing or wrong credential, and connections that were refused or cut.",
            {
                "unauthenticated": total(rate(gateway("unauthenticated_total"))),
                "over the connection limit": total(rate(gateway("connections_refused_total"))),
                "not reading replies": total(rate(gateway("readers_evicted_total"))),
            },
        ),
        Panel(
            "Valkey link",
            "bool_on_off",
            "Whether each replica reaches Valkey. Empty for a single gateway, which needs none.",
            {"{{instance}}": gateway("valkey_up")},
        ),
    ]
    return Dashboard(
        "service",
        "Service",
        "Requests, latency and the health of the gateway's replicas.",
        [*which_gateway(), Variable("model", gateway("model_servers"))],
        [headline, traffic, latency, queues, process],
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


def tenants() -> Dashboard:
    def tenant(name: str) -> str:
        return gateway(f"tenant_{name}", "tenant")

    def flow(name: str, by: str = "tenant") -> str:
        return total(rate(tenant(f"{name}_total")), by)

    def alike(name: str) -> str:
        return highest(tenant(name), "tenant")

    used, legend = flow("gpu_seconds"), "{{tenant}}"
    headline = [
        stat(
            "Active tenants",
            "short",
            "Those that use GPU time now.",
            total(f"{used} > bool 0"),
        ),
        stat(
            "At their cap", "short", "Tenants with work that waits on it.", total(alike("capped"))
        ),
        stat("Waiting requests", "short", "In all replicas.", total(tenant("waiting"))),
        stat(
            "Longest wait",
            "s",
            "Of any tenant's next requests.",
            highest(tenant("queue_delay_seconds")),
        ),
    ]
    use = [
        Panel("GPUs in use", "short", "GPU time for each second.", {legend: used}, "stacked"),
        Panel(
            "Use against cap",
            "percentunit",
            "Only for tenants that have a cap.",
            {legend: ratio(used, alike("cap_gpus"))},
        ),
        Panel(
            "GPU hours",
            "short",
            "Over the chosen time. This is an estimate; bill from `tidegate usage`.",
            {legend: f"{total(increase(tenant('gpu_seconds_total')), 'tenant')} / 3600"},
            "bargauge",
        ),
    ]
    waits = [
        Panel(
            "Waiting requests by tenant",
            "short",
            "In the gateway's queues.",
            {legend: total(tenant("waiting"), "tenant")},
        ),
        Panel(
            "Mean wait",
            "s",
            "Time in the gateway, of the requests that ended.",
            {legend: ratio(flow("wait_seconds"), flow("requests"))},
        ),
        Panel(
            "Waiting on the cap",
            "bool_yes_no",
            "If a tenant waits and this says no, its cap is not why. The status page has the "
            "reason.",
            {legend: alike("capped")},
        ),
    ]
    traffic = [
        Panel("Requests", "reqps", "However they ended.", {legend: flow("requests")}, "stacked"),
        Panel(
            "Data",
            "Bps",
            "Requests, after inflation, and replies.",
            {f"{legend} in": flow("request_bytes"), f"{legend} out": flow("reply_bytes")},
        ),
        Panel(
            "GPUs by pool and model",
            "short",
            "Where the chosen tenants' GPU time goes.",
            {"{{pool}} {{model}}": f"{flow('gpu_seconds', 'pool, model')} > 0"},
            "stacked",
        ),
    ]
    limits = [
        Panel("Caps", "short", "The most GPUs that each may use.", {legend: alike("cap_gpus")}),
        Panel(
            "Guarantees",
            "short",
            "The GPUs that each gets first when it has work.",
            {legend: alike("guarantee_gpus")},
        ),
        Panel(
            "Weights",
            "short",
            "Busy tenants share GPU time in these proportions.",
            {legend: alike("weight")},
        ),
    ]
    return Dashboard(
        "tenants",
        "Tenants",
        "Who uses the GPUs, against their limits, and who waits.",
        [*which_gateway(), Variable("tenant", gateway("tenant_weight"))],
        [headline, use, waits, traffic, limits],
    )


def load_tests() -> Dashboard:
    def loadgen(name: str) -> str:
        return select(f"loadgen_{name}", "site", "workload")

    def flow(name: str, by: str = "") -> str:
        return total(rate(loadgen(f"{name}_total")), by)

    latency, site = loadgen("latency_seconds_bucket"), "{{site}}"
    # A cause has no series until it first occurs.
    errors = f"({flow('errors')} or vector(0))"
    headline = [
        stat(
            "Sites",
            "short",
            "Those that report.",
            f"count({highest(loadgen('requests_total'), 'site')})",
        ),
        stat("Throughput", "reqps", "Requests that were served.", flow("requests")),
        stat("Latency, p99", "s", "Over all chosen sites.", quantile(0.99, latency)),
        stat(
            "Failed",
            "percentunit",
            "Of the requests that ended.",
            ratio(errors, f"{flow('requests')} + {errors}"),
            red_from=0.01,
        ),
    ]
    throughput = [
        Panel(
            "Requests by site",
            "reqps",
            "Those that were served.",
            {site: flow("requests", "site")},
            "stacked",
        ),
        Panel(
            "Rows by site",
            "rowsps",
            "Served requests times their batch size.",
            {site: flow("items", "site")},
            "stacked",
        ),
        Panel(
            "Events by site",
            "ops",
            "Events that simulated jobs finished. Other kinds of load have none.",
            {site: flow("events", "site")},
            "stacked",
        ),
    ]
    delay = [
        Panel(
            "Latency by site",
            "s",
            "In an open loop it runs from the scheduled send.",
            {
                f"{site} p50": quantile(0.5, latency, "site"),
                f"{site} p99": quantile(0.99, latency, "site"),
            },
        ),
        Panel(
            "Latency by workload, p99",
            "s",
            "Over all chosen sites.",
            {"{{workload}}": quantile(0.99, latency, "workload")},
        ),
        Panel(
            "Round trip",
            "s",
            "The network's part of the latency, measured before each level.",
            {site: f"min by (site) ({loadgen('round_trip_seconds')})"},
        ),
    ]
    rest = [
        Panel(
            "Load",
            "short",
            "The level's value for one generator: a concurrency, a rate, jobs or a scale.",
            {f"{site} {{{{workload}}}}": highest(loadgen("load"), "site, workload")},
        ),
        Panel(
            "Errors",
            "reqps",
            "By site and cause. Empty while nothing has failed.",
            {f"{site} {{{{cause}}}}": flow("errors", "site, cause")},
            "stacked",
        ),
        Panel(
            "Data by site",
            "Bps",
            "Compare it with the site's link.",
            {
                f"{site} sent": flow("sent_bytes", "site"),
                f"{site} received": flow("received_bytes", "site"),
            },
        ),
    ]
    return Dashboard(
        "load-tests",
        "Load tests",
        "What `loadgen --metrics-listen` measures at each site.",
        [
            Variable("namespace", "loadgen_requests_total"),
            Variable("site", select("loadgen_requests_total")),
            Variable("workload", select("loadgen_requests_total", "site")),
        ],
        [headline, throughput, delay, rest],
        span="15m",
    )


def render_variable(variable: Variable) -> Json:
    query = f"label_values({variable.series}, {variable.label})"
    # ".*" also matches a missing label, as `namespace` is outside Kubernetes.
    everything = {"allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return {
        "name": variable.label,
        "label": variable.label.capitalize(),
        "type": "query",
        "datasource": DATASOURCE,
        "query": query,
        "definition": query,
        "refresh": 2,  # When the time range changes.
        "sort": 1,
        "multi": not variable.single,
        "includeAll": not variable.single,
        **({} if variable.single else everything),
    }


def render_panel(panel: Panel) -> Json:
    is_graph = panel.kind in ("timeseries", "stacked")
    defaults: Json = {"unit": panel.unit, "min": 0}
    options: Json
    if is_graph:
        stacked = panel.kind == "stacked"
        defaults["color"] = {"mode": "palette-classic"}
        defaults["custom"] = {
            "fillOpacity": 30 if stacked else 0,
            "showPoints": "never",
            "stacking": {"mode": "normal" if stacked else "none"},
        }
        options = {
            "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
            "tooltip": {"mode": "multi", "sort": "desc"},
        }
    else:
        steps: list[Json] = [
            {"color": "blue" if panel.red_from is None else "green", "value": None}
        ]
        if panel.red_from is not None:
            steps.append({"color": "red", "value": panel.red_from})
        defaults["color"] = {"mode": "thresholds"}
        defaults["thresholds"] = {"mode": "absolute", "steps": steps}
        options = {"reduceOptions": {"calcs": ["lastNotNull"]}, "orientation": "horizontal"}
    return {
        "type": "timeseries" if is_graph else panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": DATASOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": options,
        "targets": [
            {
                "refId": chr(ord("A") + number),
                "expr": query,
                "legendFormat": legend,
                "range": is_graph,
                "instant": not is_graph,
            }
            for number, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def lay_out(rows: Sequence[Sequence[Panel]]) -> Iterator[Json]:
    top = 0
    for row in rows:
        width = GRID_WIDTH // len(row)
        height = 4 if all(panel.kind == "stat" for panel in row) else 8
        for column, panel in enumerate(row):
            place = {"x": column * width, "y": top, "w": width, "h": height}
            yield {**render_panel(panel), "gridPos": place}
        top += height


def render(dashboard: Dashboard) -> Json:
    source = {"name": "datasource", "label": "Source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": f"tidegate-{dashboard.name}",
        "title": f"Tidegate / {dashboard.title}",
        "description": dashboard.description,
        "tags": ["tidegate"],
        "schemaVersion": 39,
        "graphTooltip": 1,  # One crosshair for all panels.
        "refresh": "30s",
        "time": {"from": f"now-{dashboard.span}", "to": "now"},
        "links": [{"type": "dashboards", "tags": ["tidegate"], "keepTime": True}],
        "templating": {"list": [source, *map(render_variable, dashboard.variables)]},
        "panels": [
            {"id": number, **panel} for number, panel in enumerate(lay_out(dashboard.rows), 1)
        ],
    }


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for dashboard in (service(), pools(), tenants(), load_tests()):
        text = json.dumps(render(dashboard), indent=2)
        (folder / f"{dashboard.name}.json").write_text(f"{text}\n")


if __name__ == "__main__":
    main()

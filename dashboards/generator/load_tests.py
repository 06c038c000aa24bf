"""The dashboard of what loadgen measures."""

from generator.parts import Dashboard, Panel, Variable, stat
from generator.queries import (
    highest,
    quantile,
    rate,
    ratio,
    select,
    total,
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

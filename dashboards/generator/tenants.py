"""The dashboard of the tenants' use, limits and waits."""

from generator.parts import Dashboard, Panel, Variable, stat
from generator.queries import (
    gateway,
    highest,
    increase,
    rate,
    ratio,
    total,
    which_gateway,
)


def tenants() -> Dashboard:
    def tenant(name: str) -> str:
        return gateway(f"tenant_{name}", "tenant")

    def flow(name: str, by: str = "tenant") -> str:
        return total(rate(tenant(f"{name}_total")), by)

    def alike(name: str) -> str:
        return highest(tenant(name), "tenant")

    def group(name: str) -> str:
        return gateway(f"group_{name}", "group")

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
            "Held jobs",
            "short",
            "New jobs that wait for room in their start-up calls.",
            total(tenant("held_jobs")),
        ),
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
    group_use = total(group("gpus"), "group")
    groups = [
        Panel(
            "GPUs by group",
            "short",
            "What each group's tenants use together. Tenants without a group are left out.",
            {"{{group}}": group_use},
            "stacked",
        ),
        Panel(
            "Groups against their caps",
            "percentunit",
            "Only for groups that have a cap.",
            {"{{group}}": ratio(group_use, highest(group("cap_gpus"), "group"))},
        ),
        Panel(
            "Waiting requests by group",
            "short",
            "In the gateway's queues.",
            {"{{group}}": total(group("waiting"), "group")},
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
            "Held jobs by tenant",
            "short",
            "New jobs that `hold_jobs_above` keeps in their start-up calls.",
            {legend: total(tenant("held_jobs"), "tenant")},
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
        [
            *which_gateway(),
            Variable("group", gateway("group_weight")),
            Variable("tenant", gateway("tenant_weight")),
        ],
        [headline, use, groups, waits, traffic, limits],
    )

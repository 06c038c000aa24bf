"""The dashboard of links to other gateways, and of pools with a bandwidth."""

from generator.parts import Dashboard, Panel, Variable, stat
from generator.queries import gateway, highest, rate, ratio, total, which_gateway


def links() -> Dashboard:
    def link(name: str, where: str = "") -> str:
        return gateway(f"link_{name}", "pool", "backend", where=where)

    def bits(name: str, way: str, by: str = "") -> str:
        return "8 * " + total(rate(link(name, f'direction="{way}"')), by)

    def traffic(way: str) -> Panel:
        return Panel(
            way.capitalize(),
            "bps",
            "Before compression, and on the wire.",
            {
                "{{backend}} before": bits("bytes_total", way, "backend"),
                "{{backend}} on the wire": bits("wire_bytes_total", way, "backend"),
            },
        )

    def shrinking(by: str = "") -> str:
        return ratio(*(total(rate(link(name)), by) for name in ("bytes_total", "wire_bytes_total")))

    # Each replica has the whole bandwidth, so the fullest one is shown.
    used = total(rate(link("wire_bytes_total")), "instance, pool, direction")
    cap = highest(gateway("pool_bandwidth_bytes_per_second", "pool"), "instance, pool")
    use = highest(f"{used} / on (instance, pool) group_left {cap}", "pool, direction")
    round_trip = link("round_trip_seconds")
    headline = [
        stat("Sent on the wire", "bps", "After compression.", bits("wire_bytes_total", "sent")),
        stat(
            "Received on the wire",
            "bps",
            "After compression.",
            bits("wire_bytes_total", "received"),
        ),
        stat("Compression", "short", "Bytes before it for each on the wire.", shrinking()),
        stat("Longest round trip", "s", "Over all links and replicas.", highest(round_trip)),
    ]
    wire = [
        Panel(
            "Use of the bandwidth",
            "percentunit",
            "Of pools that have one, at the replica that uses most. Near 100%, work waits for it.",
            {"{{pool}} {{direction}}": use},
        ),
        Panel(
            "Compression by link",
            "short",
            "Bytes before it for each on the wire. A plain Triton server has 1.",
            {"{{backend}}": shrinking("backend")},
        ),
    ]
    times = [
        Panel(
            "Round trip",
            "s",
            "The least of recent probes, at the replica where that is longest.",
            {"{{backend}}": highest(round_trip, "backend")},
        ),
        Panel(
            "Wait at the far side",
            "s",
            "How long requests wait in the far gateway's queue, as it reports.",
            {"{{backend}}": highest(link("far_wait_seconds"), "backend")},
        ),
    ]
    return Dashboard(
        "links",
        "Links",
        "What crosses each link to another gateway, and how much of its bandwidth that takes.",
        [
            *which_gateway(),
            Variable("pool", gateway("link_round_trip_seconds")),
            Variable("backend", gateway("link_round_trip_seconds", "pool")),
        ],
        [headline, [traffic("sent"), traffic("received")], wire, times],
    )

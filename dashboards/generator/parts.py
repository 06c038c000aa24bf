"""What a dashboard consists of, apart from how Grafana spells it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal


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

"""The numbers that a result's plots show."""

import statistics
from dataclasses import dataclass

from bench.result import Plot, Result


@dataclass(frozen=True)
class Point:
    """The repeats of one subject in one case."""

    case: str
    subject: str
    x: float  # Zero in a chart of bars.
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Chart:
    plot: Plot
    x_label: str
    y_label: str
    points: list[Point]


def charts(result: Result) -> list[Chart]:
    """Leaves out plots without samples, as after `--case`. If none is left, makes up one."""
    declared = [_chart(result, plot) for plot in result.plots]
    if filled := [chart for chart in declared if chart.points]:
        return filled
    defaults = (_chart(result, Plot(title, key)) for key, title in result.columns.items())
    return [chart for chart in defaults if chart.points][:1]


def _chart(result: Result, plot: Plot) -> Chart:
    points = []
    for case, subject in result.measured():
        if case not in (plot.cases or [case]) or subject not in (plot.subjects or [subject]):
            continue
        xs = result.values(case, subject, plot.x) if plot.x else [0.0]
        ys = result.values(case, subject, plot.y)
        if xs and ys:
            x, y = statistics.median(xs), statistics.median(ys)
            points.append(Point(case, subject, x, y, min(ys), max(ys)))
    return Chart(plot, result.columns[plot.x] if plot.x else "", result.columns[plot.y], points)

"""A result's charts, one below the other in one picture. Lengths are in inches."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import Bbox

from bench.charts import Chart, Point, charts
from bench.result import GATEWAY, Result, number

# Okabe and Ito's colours, then Tol's. Lines also differ in their markers.
GATEWAY_COLOUR = "#0072b2"
COLOURS = ("#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#999999", "#882255", "#999933")
MARKERS = "s^DvPX*<>"
INK = "#222222"

WIDTH, MARGIN, GAP = 9.0, 0.2, 0.25
TEXT_LINE, BAR, LINES_HEIGHT, TICKS = 0.22, 0.22, 2.6, 0.5
LETTER = 0.075  # A generous mean, since the viewer chooses the font.
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tidegate",  # Identifiers are random without it.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": INK,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titlepad": 3,
    "grid.color": "#e5e5e5",
    "legend.frameon": False,
}


def draw(result: Result, path: Path) -> None:
    """The format follows the suffix. The background is opaque, to be legible on dark pages."""
    with matplotlib.style.context(["default", STYLE]):
        sheet = _Sheet(subject for _, subject in result.measured())
        for chart in charts(result):
            sheet.add(chart)
        key = "Values are medians, and thin lines span the repeats."
        sheet.text(f"{key} Servers: {result.servers}.", size=8)
        sheet.save(path)


class _Sheet:
    """Fills downwards from y = 0. A layout engine would not give the same bytes every time."""

    def __init__(self, subjects: Iterable[str]) -> None:
        # One inch square, so that the figure's coordinates are inches. `save` sets the extent.
        self._figure, self._y = Figure(figsize=(1, 1)), -MARGIN
        others = [subject for subject in dict.fromkeys(subjects) if subject != GATEWAY]
        self._colours = dict(zip(others, itertools.cycle(COLOURS))) | {GATEWAY: GATEWAY_COLOUR}
        self._markers = dict(zip(others, itertools.cycle(MARKERS))) | {GATEWAY: "o"}

    def add(self, chart: Chart) -> None:
        self.text(chart.plot.title, size=10, weight="bold")
        if chart.plot.x:
            self._lines(chart)
        else:
            self._bars(chart)
        self._y -= GAP

    def text(self, text: str, size: int = 9, weight: str = "normal") -> None:
        for line in textwrap.wrap(text, 1000 // size if weight == "normal" else 900 // size):
            self._figure.text(MARGIN, self._y, line, size=size, weight=weight, va="top")
            self._y -= TEXT_LINE

    def save(self, path: Path) -> None:
        extent = Bbox.from_extents(0, self._y, WIDTH, 0)
        self._figure.savefig(path, bbox_inches=extent, metadata={"Date": None, "Creator": None})

    def _lines(self, chart: Chart) -> None:
        subjects = _distinct(point.subject for point in chart.points)
        left, legend = 1.1, _room_for(subjects) + 0.6
        self._y -= 0.1 + LINES_HEIGHT
        axes = self._figure.add_axes((left, self._y, WIDTH - left - legend, LINES_HEIGHT))
        self._y -= TICKS
        for subject in subjects:
            points = sorted((p for p in chart.points if p.subject == subject), key=lambda p: p.x)
            xs, colour = [p.x for p in points], self._colours[subject]
            marker, layer = self._markers[subject], 4 if subject == GATEWAY else 3
            axes.plot(
                xs,
                [p.median for p in points],
                color=colour,
                marker=marker,
                label=subject,
                zorder=layer,
            )
            axes.vlines(xs, [p.low for p in points], [p.high for p in points], colour)
        if chart.plot.log_x:
            axes.set_xscale("log")
        if chart.plot.log_y:
            axes.set_yscale("log")
        elif all(point.low >= 0 for point in chart.points):
            axes.set_ylim(0, 1.05 * max(point.high for point in chart.points) or 1)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        _plain_ticks(axes.xaxis)
        _plain_ticks(axes.yaxis)
        axes.grid()
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    def _bars(self, chart: Chart) -> None:
        subjects = _distinct(point.subject for point in chart.points)
        cases = _distinct(point.case for point in chart.points)
        # A bar alone on its own scale would show nothing.
        if len(subjects) == 1:
            self._caption(chart)
            self._row(chart, {subjects[0]: chart.points}, 1, lambda point: point.case)
        elif len(cases) > 1 and len(subjects) == len(chart.points):
            self._caption(chart)
            self._row(chart, {"": chart.points}, 1, lambda point: f"{point.subject}, {point.case}")
        else:
            self._caption(chart, "each panel has its own scale" if len(cases) > 1 else "")
            self._panels(chart, subjects, cases)

    def _caption(self, chart: Chart, remark: str = "") -> None:
        unit = chart.y_label if chart.y_label != chart.plot.title else ""
        scale = "logarithmic" if chart.plot.log_y else ""
        remarks = "; ".join(filter(None, (scale, remark)))
        self.text(f"{unit} ({remarks})".strip() if remarks else unit)

    def _panels(self, chart: Chart, subjects: Sequence[str], cases: Sequence[str]) -> None:
        fitting = int((WIDTH - _room_for(subjects)) // max(2.1, _room_for(cases)))
        columns = math.ceil(len(cases) / math.ceil(len(cases) / max(1, fitting)))
        for first in range(0, len(cases), columns):
            row = cases[first : first + columns]
            panels = {case: [p for p in chart.points if p.case == case] for case in row}
            self._row(chart, panels, columns, lambda point: point.subject)

    def _row(
        self,
        chart: Chart,
        panels: dict[str, list[Point]],
        columns: int,
        label: Callable[[Point], str],
    ) -> None:
        """Panels side by side, which share the labels on their left."""
        everywhere = _distinct(map(label, chart.points))
        here = {label(point) for points in panels.values() for point in points}
        labels = [each for each in everywhere if each in here]
        left, height = MARGIN + _room_for(everywhere), BAR * len(labels)
        step = (WIDTH - left) / columns
        self._y -= TEXT_LINE + height
        for column, (title, points) in enumerate(panels.items()):
            axes = self._figure.add_axes((left + column * step, self._y, step - MARGIN, height))
            axes.set(title=title, ylim=(len(labels) - 0.5, -0.5))
            shown = labels if column == 0 else []
            axes.set_yticks(range(len(shown)), shown)
            axes.tick_params(length=0)
            axes.spines["bottom"].set_visible(False)
            for point in points:
                self._bar(axes, labels.index(label(point)), point, chart.plot.log_y)
            _scale_bars(axes, points, chart.plot.log_y, step - MARGIN)
        self._y -= 0.1

    def _bar(self, axes: Axes, place: int, point: Point, log: bool) -> None:
        colour = self._colours[point.subject]
        # A logarithmic scale has no zero, so the length of a bar would mean nothing.
        if log:
            axes.plot(point.median, place, "o", color=colour)
        else:
            axes.barh(place, point.median, height=0.75, color=colour)
        if point.low < point.high:
            axes.plot([point.low, point.high], [place, place], "|-", color=INK, linewidth=1)
        end = (max(point.high, 0), place)
        axes.annotate(_value(point), end, (6, 0), textcoords="offset points", va="center")


def _scale_bars(axes: Axes, points: Sequence[Point], log: bool, width: float) -> None:
    """Bars carry their values, so they need room for those, and no ticks."""
    stretch = width / (width - _room_for([_value(point) for point in points]))
    low, high = min(p.low for p in points), max(p.high for p in points)
    if log and low > 0:
        axes.set_xscale("log")
        axes.set_xlim(low / 3, low / 3 * (3 * high / low) ** stretch)
    else:
        start = min(low, 0)
        axes.set_xlim(start, start + (max(high, 0) - start or 1) * stretch)
    axes.xaxis.set_major_locator(NullLocator())
    axes.xaxis.set_minor_locator(NullLocator())


def _value(point: Point) -> str:
    """Beside 1,425, a reader would take 1.656 for the larger."""
    is_ambiguous = 1 < abs(point.median) < 10 and point.median != round(point.median)
    return f"{point.median:.2f}" if is_ambiguous else number(point.median)


def _plain_ticks(axis: Axis) -> None:
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 200 else (1,)))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def _room_for(texts: Sequence[str]) -> float:
    return LETTER * max(map(len, texts)) + 0.15


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))

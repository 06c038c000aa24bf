"""What a benchmark measured, in the form that is saved as JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

GATEWAY = "Tidegate"


def number(value: float) -> str:
    """As tables and plots show it."""
    if abs(value) >= 100 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


@dataclass(frozen=True)
class Sample:
    """One run of one subject: the gateway, a peer, or the servers on their own."""

    case: str
    subject: str
    repeat: int
    values: dict[str, float]
    raw: Any  # loadgen's own report.


@dataclass(frozen=True)
class Target:
    relation: Literal["at most", "at least"]
    bound: float
    every_repeat: bool = False  # Judge the worst repeat, not the median.

    def judged(self, values: list[float]) -> float:
        if not self.every_repeat:
            return statistics.median(values)
        return max(values) if self.relation == "at most" else min(values)

    def is_met(self, values: list[float]) -> bool:
        value = self.judged(values)
        return value <= self.bound if self.relation == "at most" else value >= self.bound


NO_FAILURES = Target("at most", 0, every_repeat=True)


@dataclass(frozen=True)
class Figure:
    """A number that a benchmark exists to find, with one value for each repeat."""

    case: str
    name: str
    values: list[float]
    target: Target | None


@dataclass(frozen=True)
class Plot:
    """One chart of the samples. `y` and `x` are keys of `Result.columns`.

    Without `x`: a bar for each subject, in a panel for each case with a scale of its own.
    If there is only one subject, or no subject is in two cases, all bars share a panel.
    With `x`: a line for each subject, with a point for each case.
    Either shows the median of the repeats, and their range.
    """

    title: str
    y: str
    x: str | None = None
    cases: Sequence[str] = ()  # Empty means all.
    subjects: Sequence[str] = ()  # Empty means all.
    log_x: bool = False
    log_y: bool = False


@dataclass
class Result:
    method: str = ""
    servers: str = ""  # Which were real, and which emulated.
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # Titles of the samples' values.
    samples: list[Sample] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)  # If empty, the first column is drawn.

    def record(self, case: str, subject: str, raw: Any, **values: float) -> None:
        repeat = len(self._samples(case, subject))
        self.samples.append(Sample(case, subject, repeat, values, raw))

    def measured(self) -> list[tuple[str, str]]:
        """Each pair of case and subject once, in the order of their first samples."""
        return list(dict.fromkeys((sample.case, sample.subject) for sample in self.samples))

    def values(self, case: str, subject: str, column: str) -> list[float]:
        return [s.values[column] for s in self._samples(case, subject) if column in s.values]

    def compare(
        self, case: str, column: str, subject: str, baseline: str, target: Target | None = None
    ) -> None:
        """Divides within each repeat, so that a drift in the machine's speed cancels."""
        pairs = zip(
            self.values(case, subject, column), self.values(case, baseline, column), strict=True
        )
        name = f"{self.columns[column]}: {subject} / {baseline}"
        self.figures.append(Figure(case, name, [a / b for a, b in pairs], target))

    def check(self, case: str, column: str, subject: str, target: Target) -> None:
        name = f"{self.columns[column]}: {subject}"
        self.figures.append(Figure(case, name, self.values(case, subject, column), target))

    def check_failures(self, title: str, cases: Sequence[str], subjects: Sequence[str]) -> None:
        """One figure for all of these, summed within each repeat."""
        failed = (self.values(case, subject, "failed") for case in cases for subject in subjects)
        totals = [sum(repeat) for repeat in zip(*failed, strict=True)]
        self.figures.append(Figure(title, "Failed", totals, NO_FAILURES))

    def _samples(self, case: str, subject: str) -> list[Sample]:
        return [s for s in self.samples if (s.case, s.subject) == (case, subject)]

"""Measurements, and the verdicts that follow from them."""

import math
import statistics
from typing import NamedTuple, Optional

import attrs

# A cost may grow this much faster than the work, because of noise and of tables that double.
GROWTH_ALLOWANCE = 1.25
_VERDICTS = {True: "met", False: "**missed**"}


class Unit(NamedTuple):
    symbol: str
    size: float


RATE = Unit("k/s", 1e3)
MICROSECONDS = Unit("µs", 1e-6)
MILLISECONDS = Unit("ms", 1e-3)
SECONDS = Unit("s", 1)
MEGABYTES = Unit("MB", 1e6)
COUNT = Unit("", 1)


def rounded(value):
    """Three significant digits, and never an exponent."""
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


@attrs.frozen
class Figure:
    """One value from each round."""

    values: tuple = attrs.field(converter=tuple)
    unit: Unit

    @property
    def median(self):
        return statistics.median(self.values)

    def over(self, other):
        """The median of each round's ratio. A shared machine's speed drifts between rounds."""
        return statistics.median(a / b for a, b in zip(self.values, other.values))

    def brief(self):
        return f"{rounded(self.median / self.unit.size)} {self.unit.symbol}".strip()

    def __str__(self):
        low, high = (rounded(pick(self.values) / self.unit.size) for pick in (min, max))
        return self.brief() if low == high else f"{self.brief()} ({low} to {high})"


@attrs.frozen
class Target:
    """A bound on our median, in the figure's unit, or on its ratio to the figure beside it."""

    at_least: Optional[float] = None
    at_most: Optional[float] = None
    is_ratio: bool = True

    def holds(self, value):
        return value >= self.at_least if self.at_most is None else value <= self.at_most


def limit(at_most):
    return Target(at_most=at_most, is_ratio=False)


@attrs.frozen
class Line:
    """A line of the table. `beside` is C's figure, unless `beside_is` names another."""

    work: str
    ours: Figure
    target: Target
    beside: Optional[Figure] = None
    beside_is: str = "C"

    HEADER = "Work", "Ours", "Beside", "Ratio"
    VERDICT_HEADER = "Target", "Result"

    @property
    def ratio(self):
        return self.ours.over(self.beside)

    @property
    def is_met(self):
        own = self.ours.median / self.ours.unit.size
        return self.target.holds(self.ratio if self.target.is_ratio else own)

    def cells(self):
        return (
            self.work,
            str(self.ours),
            f"{self.beside_is}: {self.beside}" if self.beside else "",
            f"{self.ratio:.2f}" if self.target.is_ratio else "",
        )

    def verdict_cells(self):
        target = self.target
        bound = f"≥ {target.at_least:g}" if target.at_most is None else f"≤ {target.at_most:g}"
        unit = "" if target.is_ratio else self.ours.unit.symbol
        return f"{bound} {unit}".strip(), _VERDICTS[self.is_met]


@attrs.frozen
class Growth:
    """A cost of ours at a tenth of some work, and at the whole."""

    work: str
    cost: str
    tenth: Figure
    whole: Figure

    HEADER = "Work", "Cost", "At a tenth", "At full size", "Growth"
    VERDICT_HEADER = ("Result",)

    @property
    def is_met(self):
        return self.whole.over(self.tenth) <= 10 * GROWTH_ALLOWANCE

    def cells(self):
        factor = f"{self.whole.over(self.tenth):.1f}"
        return self.work, self.cost, self.tenth.brief(), self.whole.brief(), factor

    def verdict_cells(self):
        return (_VERDICTS[self.is_met],)


@attrs.frozen
class Curve:
    """Hits a second by the number of clients, for the plot."""

    name: str
    rates: dict


def tables(results, judged):
    by_kind = ([each for each in results if isinstance(each, kind)] for kind in (Line, Growth))
    return "\n\n".join(table(found, judged) for found in by_kind if found)


def table(results, judged):
    """Markdown, padded so that it reads in a terminal too. `judged` adds targets and verdicts."""
    rows = [results[0].HEADER + results[0].VERDICT_HEADER * judged]
    rows += [each.cells() + each.verdict_cells() * judged for each in results]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

"""The benchmark runs, and its checks can fail. Nothing here asserts a speed."""

import pytest

from tests.bench.daemons import WrongAnswer
from tests.bench.figures import (
    RATE,
    SECONDS,
    Curve,
    Figure,
    Growth,
    Line,
    Target,
    limit,
    table,
    tables,
)
from tests.bench.rows import ROWS
from tests.bench.stage import QUICK, open_stage


@pytest.fixture(scope="module")
def stage():
    with open_stage(QUICK) as opened:
        yield opened


# The kernel's row would boot the guest once more, and tests/guest has those requests.
@pytest.mark.parametrize("name", [name for name in ROWS if name != "kernel"])
def test_a_row_gets_only_successes_and_gives_figures(stage, name):
    results = [each for each in ROWS[name](stage) if not isinstance(each, Curve)]
    assert results[0].ours.median > 0
    assert all(each.work in table([each], judged=True) for each in results)


def test_refusals_do_not_count_as_answers(stage):
    stage.preload(stage.ours)
    with pytest.raises(WrongAnswer, match="failed requests"):
        stage.ours.ask_once(1, [*stage.destinations(), "lid:999"], source=stage.ours.host)


def test_verdicts_follow_the_medians():
    ours, c = Figure([1, 50_000, 900_000], RATE), Figure([100_000] * 3, RATE)
    assert [Line("", ours, Target(least), c).is_met for least in (0.5, 0.6)] == [True, False]
    assert [Line("", ours, Target(at_most=most), c).is_met for most in (0.5, 0.4)] == [True, False]
    assert [Line("", ours, limit(most)).is_met for most in (50, 49)] == [True, False]
    tenth = Figure([1], SECONDS)
    assert [Growth("", "", tenth, Figure([n], SECONDS)).is_met for n in (10, 13)] == [True, False]
    assert "**missed**" in table([Line("", ours, limit(49))], judged=True)


def test_the_tables_for_the_manual_hold_only_figures():
    ours, c = Figure([3], SECONDS), Figure([2], SECONDS)
    results = [Line("Start", ours, Target(at_most=1.25), c), Growth("Load", "time", c, ours)]
    rows = [line.split("|")[1:-1] for line in tables(results, judged=False).splitlines()]
    assert [[cell.strip() for cell in row] for row in rows if row and "-" not in row[0]] == [
        ["Work", "Ours", "Beside", "Ratio"],
        ["Start", "3 s", "C: 2 s", "1.50"],
        ["Work", "Cost", "At a tenth", "At full size", "Growth"],
        ["Load", "time", "2 s", "3 s", "1.5"],
    ]

"""acme's parsers, on any input."""

import contextlib
import io

from hypothesis import given
from hypothesis import strategies as st

from ib_acme.classic.flags import UsageError, parse_flags
from ib_acme.classic.output import inert
from ib_acme.fleet.watching import hit_ratio, rates_between
from ib_acme.hosts.nodeset import expand, fold
from libacm import Counters

node_set_like = st.text(max_size=12) | st.text("n01-,[]: ;#='\"", max_size=14)
counters = st.builds(Counters, *[st.integers(0, 2**64 - 1)] * 7)


@given(node_set_like)
def test_expanding_twice_changes_nothing(text):
    try:
        names = expand(text)[:100]
    except ValueError:
        return
    assert expand(",".join(names)) == names


@given(st.sets(st.from_regex(r"(n|r[12]n)[0-9]{1,3}(-ib)?", fullmatch=True), min_size=1))
def test_expanding_undoes_folding(names):
    assert sorted(expand(fold(names))) == sorted(names)


@given(
    st.lists(
        st.sampled_from(
            ["-d", "-s", "-f", "-e", "-P", "-S", "-C", "-v", "-A", "--json", "--watch", "1", "s"]
        )
        | node_set_like
    )
)
def test_any_command_line_has_a_task_or_is_refused(argv):
    with contextlib.suppress(UsageError, SystemExit), contextlib.redirect_stdout(io.StringIO()):
        flags = parse_flags(argv)
        assert flags.asks_fleet or flags.asks_daemon or flags.writes_files


@given(st.text() | st.text('=+-@ "\t\r;a'))
def test_no_cell_is_a_formula(text):
    cell = inert(text)
    assert cell.isprintable()
    assert ";" not in cell
    assert not cell.lstrip(' "').startswith(tuple("=+-@"))


@given(counters, counters, st.floats(0.001, 1e6))
def test_no_rate_is_negative(before, after, seconds):
    rates = rates_between(before, after, seconds)
    assert min(rates.values()) >= 0
    assert 0 <= (hit_ratio(rates) or 0) <= 1

"""Whatever the last release offered to programs and scripts is still offered. More may be."""

from pathlib import Path

import pytest

from tests import surface
from tests.fake_daemons import reserved_port

RELEASED = Path(__file__).parents[2] / "fixtures" / "released-surface.txt"


def lost(part, facts):
    lines = (line.partition(": ") for line in RELEASED.read_text().splitlines())
    released = {fact for name, _, fact in lines if name == part}
    assert released
    return sorted(released - set(facts))


@pytest.mark.parametrize("part", ["python", "flags", "options"])
def test_no_name_flag_or_option_is_lost(part):
    assert lost(part, getattr(surface, part)()) == []


def test_no_json_key_or_metric_is_lost():
    with reserved_port("127.61.25.1") as port:
        assert lost("output", surface.output(port)) == []

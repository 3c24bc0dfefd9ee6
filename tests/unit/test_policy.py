"""`decide` over every combination of its facts, and the trust that it is told of."""

import itertools

import pytest

from ibacm.cache.policy import Caller, Decision, Facts, Failed, Trust, decide
from ibacm.cache.state import ABSENT, CONTRADICTED, SUSPECT, VALID, Origin, State
from ibacm.cache.trust import SAMPLE_SIZE, RouteFileTrust, Sources

SERVE, SERVE_STALE, CHECK_THEN_STALE, LOOK_UP, REFUSE = Decision
ALL = [
    Facts(*each)
    for each in itertools.product(State, [None, *Origin], Trust, Failed, Caller, [False, True])
]


def decided(*decisions):
    found = [facts for facts in ALL if decide(facts) in decisions]
    assert found
    return found


def test_exactly_the_confirmed_rows_are_served_as_they_are():
    """The hit loop relies on this: no other fact matters for such a row."""
    confirmed = [each for each in ALL if each.state is VALID and each.trust is Trust.TRUSTED]
    assert decided(SERVE) == confirmed


def test_a_stale_answer_needs_the_option_a_client_a_plausible_row_and_no_denial():
    for facts in decided(SERVE_STALE, CHECK_THEN_STALE):
        assert facts.serve_stale and facts.caller is Caller.CLIENT
        assert facts.state not in (ABSENT, CONTRADICTED) and facts.failed is not Failed.DENIAL


def test_a_row_goes_without_a_check_only_after_silence_or_in_a_sampled_table():
    for facts in decided(SERVE_STALE):
        is_sampled = facts[:3] == (VALID, Origin.TABLE, Trust.SAMPLED)
        assert is_sampled or facts.failed is Failed.SILENCE


def test_a_request_is_refused_after_a_failure_and_looked_up_otherwise():
    assert {facts.failed for facts in decided(REFUSE)} == {Failed.SILENCE, Failed.DENIAL}
    assert {facts.failed for facts in decided(LOOK_UP, CHECK_THEN_STALE)} == {Failed.NO}


def test_a_client_with_serve_stale_is_never_failed_by_silence_while_it_has_a_plausible_row():
    for facts in decided(LOOK_UP, REFUSE):
        if facts.serve_stale and facts.caller is Caller.CLIENT and facts.state in (VALID, SUSPECT):
            assert facts.failed is Failed.DENIAL


@pytest.mark.parametrize(
    "worse",
    [
        {"state": CONTRADICTED},
        {"state": ABSENT},
        {"trust": Trust.DOUBTED},
        {"failed": Failed.DENIAL},
        {"caller": Caller.KERNEL},
        {"serve_stale": False},
    ],
    ids=str,
)
def test_a_worse_fact_never_gives_a_better_decision(worse):
    assert all(decide(facts._replace(**worse)) >= decide(facts) for facts in ALL)


@pytest.fixture
def sampled():
    """A table from 1, an event at 2, and a sample that has agreed."""
    sources = Sources()
    sources.is_table_due = True
    sources.note_table(1)
    sources.note_event(2)
    for number in range(SAMPLE_SIZE):
        assert sources.of_route(Origin.TABLE, 1) is Trust.DOUBTED
        sources.note_agreement(bytes([number]))
    assert sources.of_route(Origin.TABLE, 1) is Trust.SAMPLED
    return sources


def test_the_sample_stands_only_for_the_table(sampled):
    assert sampled.of_route(Origin.SA, 1) is sampled.of_address(1) is Trust.DOUBTED
    assert sampled.of_route(Origin.SA, 3) is sampled.of_address(3) is Trust.TRUSTED


@pytest.mark.parametrize(
    "news",
    [
        lambda sources: sources.note_wrong_route(),
        lambda sources: sources.note_failed_fetch(),
        lambda sources: setattr(sources, "is_table_due", False),
        lambda sources: sources.note_event(3),
        lambda sources: sources.doubt_routes(3, check_each=False),
    ],
)
def test_what_ends_the_sample(sampled, news):
    news(sampled)
    assert sampled.of_route(Origin.TABLE, 1) is Trust.DOUBTED


def test_a_failed_sample_lasts_until_a_table_that_is_newer_than_the_event(sampled):
    sampled.note_wrong_route()
    sampled.note_event(4)
    sampled.note_table(3)
    assert not sampled.can_sample(Origin.TABLE, 3)
    sampled.note_table(5)
    sampled.note_wrong_route()  # of a trusted table, so it concerns one peer
    assert sampled.of_route(Origin.TABLE, 5) is Trust.TRUSTED
    sampled.note_event(6)
    assert sampled.can_sample(Origin.TABLE, 5)


def test_doubt_in_the_routes_spares_the_addresses():
    sources = Sources()
    sources.doubt_routes(2, check_each=True)
    assert (sources.of_address(1), sources.of_route(Origin.SA, 1)) == (Trust.TRUSTED, Trust.DOUBTED)


@pytest.mark.parametrize(
    ("was_quiet", "has_event", "trust"),
    [(True, False, Trust.TRUSTED), (False, False, Trust.DOUBTED), (True, True, Trust.DOUBTED)],
)
def test_a_restart_casts_doubt_until_it_is_known_to_have_been_quiet(was_quiet, has_event, trust):
    sources = Sources()
    sources.begin_gap(2)
    assert sources.of_address(1) is Trust.DOUBTED
    if has_event:
        sources.note_event(3)
    sources.end_gap(was_quiet=was_quiet)
    assert sources.of_address(1) is sources.of_route(Origin.SA, 1) is trust


def test_a_route_file_is_trusted_only_if_it_was_written_after_the_last_event():
    trust = RouteFileTrust()
    assert trust.take("from a clock that is ahead", 500)
    trust.doubt(100)
    assert not trust.take("from a clock that is ahead", 500)
    assert not trust.take("rewritten before the event", 99)
    assert trust.take("rewritten after it", 101)

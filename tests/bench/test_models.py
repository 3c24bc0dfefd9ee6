"""What `sa_depth auto` and `route_prefetch` promise, on the job-start model."""

import pytest

from tests.bench import audit_model, prefetch_model
from tests.bench.job_start import model

PAIRS = 30 * 29


def test_auto_beats_a_depth_of_one_where_the_sa_has_room():
    one, auto = (model(30, mode, round_trip=0.005) for mode in ("sa_depth 1", "auto"))
    assert (one.queries, one.failures) == (auto.queries, auto.failures) == (PAIRS, 0)
    assert auto.seconds < one.seconds / 2


@pytest.mark.parametrize("answers_busy", [False, True])
@pytest.mark.parametrize("queue", [24, 64])
def test_auto_loses_no_lookup_where_it_has_not(queue, answers_busy):
    result = model(40, "auto", round_trip=0.0005, queue=queue, answers_busy=answers_busy)
    assert result.queries > 40 * 39, "the queue never overflowed"
    assert result.failures == 0


def test_a_query_that_a_full_queue_dropped_does_not_cost_a_whole_time_out():
    result = model(40, "auto", round_trip=0.005, queue=64)
    assert result.queries > 40 * 39 and result.seconds < 1


def test_a_preload_asks_nothing():
    result = model(30, "preload", round_trip=0.005)
    assert (result.queries, result.failures, result.seconds) == (0, 0, 0)


def test_with_auto_no_query_waits_a_second_and_no_route_is_missing():
    for phase in prefetch_model.model(1000):
        assert phase.longest_wait < 1 and phase.missing == 0
    _, at_once = prefetch_model.model(1000, spread=0)
    assert at_once.longest_wait > 4


def test_whole_daemons_start_a_job_with_one_audit_or_with_32_each_after_a_new_sm():
    result = model(40, "prefetch", round_trip=0.005, ranks=2)
    assert (result.queries, result.failures, result.seconds) == (40, 0, 0)
    result = model(40, "prefetch, new SM", round_trip=0.005, queue=10_000, ranks=2)
    assert (result.queries, result.failures) == (32 * 40, 0)


@pytest.mark.parametrize("change", audit_model.CHANGES)
def test_audits_cost_the_sm_little_and_only_a_change_for_all_brings_new_tables(change):
    result = audit_model.model(5, change)
    assert 0.004 < result.share_of_the_sm < 0.01
    assert (result.tables, result.wrong) == (5 * (change == "a new QoS policy"), 0)

"""`Retrier`, `Timers` and the pauses, with no protocol and no fabric."""

import itertools
import math
from random import Random
from types import SimpleNamespace

import attrs
import pytest
import trio
import trio.testing

from ibacm.base.retry import Outcome, Query, Retrier, back_off, keep_open, keep_registered
from ibacm.base.waiting import Signal, Timers
from ibacm.config.options import Options
from ibacm.fabric.interface import FabricError
from libacm.wire import Status

ANSWER = Outcome(Status.SUCCESS)


@attrs.define(eq=False)
class Numbered(Query):
    number: int
    ended: float = math.inf


class Client(Retrier):
    """Three tries of 2 s each. The other side answers after `round_trip`, unless it is None."""

    _depth, _try_seconds = 1, 2.0
    round_trip, slot_seconds = None, 2.0

    def __init__(self, nursery):
        super().__init__(SimpleNamespace(options=Options(retries=2)))
        self.nursery, self.sent, self.numbers = nursery, [], itertools.count()
        nursery.start_soon(self.run)

    def ask(self, count, **flags):
        return [self.submit(Numbered(next(self.numbers)), **flags) for _ in range(count)]

    def finish(self, query, outcome):
        query.ended = min(query.ended, trio.current_time())
        super().finish(query, outcome)

    async def _send(self, query):
        self.sent.append((query.number, round(query.sent_at, 3)))
        query.slot_ends = query.sent_at + self.slot_seconds
        if self.round_trip is not None:
            self.nursery.start_soon(self._answer, query)

    async def _answer(self, query):
        await trio.sleep(self.round_trip)
        self.finish(query, ANSWER)

    def _time_out(self, query):
        self.finish(query, Outcome(Status.ETIMEDOUT, tries=query.tries, is_answer=False))


@pytest.fixture
async def client(autojump_clock, nursery):
    return Client(nursery)


def is_idle():
    return trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf


async def test_an_unanswered_query_has_its_tries_and_then_leaves_no_timer(autojump_clock, client):
    (query,) = client.ask(1)
    outcome = await query.wait()
    assert client.sent == [(0, 0), (0, 2), (0, 4)]
    assert (outcome.status, outcome.tries, query.ended) == (Status.ETIMEDOUT, 3, 6)
    await trio.testing.wait_all_tasks_blocked()
    assert len(client) == 0 and is_idle()


async def test_the_first_outcome_stands_and_ends_the_tries(autojump_clock, client):
    (query,) = client.ask(1)
    await trio.sleep(3)
    client.finish(query, ANSWER)
    client.finish(query, Outcome(Status.ENOTCONN))
    await trio.sleep(60)
    assert (query.result, client.sent) == (ANSWER, [(0, 0), (0, 2)])


@pytest.mark.parametrize("depth", [1, 3])
async def test_the_depth_bounds_what_is_in_flight(autojump_clock, client, depth):
    client._depth, client.round_trip = depth, 0.5
    client.ask(6)
    await trio.sleep(10)
    assert [time for _, time in client.sent] == [0.5 * (each // depth) for each in range(6)]


async def test_a_try_that_has_lost_its_slot_goes_on_beside_the_next(autojump_clock, client):
    client.slot_seconds = 0.25
    client.ask(2)
    await trio.sleep(3)
    assert client.sent == [(0, 0), (1, 0.25), (0, 2), (1, 2.25)]


async def test_a_retry_that_the_protocol_asks_for_costs_no_try(autojump_clock, client):
    (query,) = client.ask(1)
    await trio.sleep(0.5)
    client._retry_after(query, 0.25)
    await query.wait()
    assert [time for _, time in client.sent] == [0, 0.75, 2.75, 4.75]


async def test_the_order_is_urgent_then_both_ends_in_turn_then_what_can_wait(
    autojump_clock, client
):
    client.round_trip = 0.01
    _, promoted = client.ask(2, can_wait=True)
    client.ask(3)
    client.ask(1, urgent=True)
    client.promote(promoted)
    await trio.sleep(1)
    assert [number for number, _ in client.sent] == [5, 1, 2, 4, 3, 0]


async def test_new_queries_keep_a_share_beside_retries(autojump_clock, client):
    client.slot_seconds = 0.25
    client.ask(20)
    await trio.sleep(3.4)
    assert [number for number, time in client.sent if time >= 2] == [0, 19, 4, 1, 18, 15]


async def test_a_short_queue_is_never_cut_but_ends_within_26_seconds(autojump_clock, client):
    client.round_trip = 0.5
    queries = client.ask(256)
    await trio.sleep(60)
    assert {each.result.status for each in queries} == {Status.SUCCESS, Status.ETIMEDOUT}
    assert max(each.ended for each in queries) == 26


@pytest.mark.parametrize(("depth", "round_trip"), [(1, 0.01), (8, 0.08), (40, 0.4)])
@pytest.mark.parametrize("count", [580, 2000])
async def test_a_queue_is_cut_only_to_what_can_be_sent_in_six_seconds(
    autojump_clock, client, depth, round_trip, count
):
    client._depth, client.round_trip = depth, round_trip
    queries = client.ask(count)
    await trio.sleep(60)
    refused = [each for each in queries if each.result.status]
    assert count - len(refused) >= min(count, 600)
    assert all(each.result.status == Status.ENOMEM and not each.tries for each in refused)
    assert sum(each.ended > 1 for each in refused) <= 0.3 * len(refused)
    assert max(each.ended for each in queries) < 7.5


async def test_a_flood_is_refused_as_fast_as_it_comes(autojump_clock, client):
    client.slot_seconds = 0.01
    client.ask(1000)
    await trio.sleep(1)
    for _ in range(100):
        client.ask(200)
        await trio.lowlevel.checkpoint()
    assert len(client) < 2000


async def test_work_that_can_wait_is_refused_first(autojump_clock, client):
    client.round_trip = 0.01
    local = client.ask(400)
    remote = client.ask(2000, can_wait=True)
    await trio.sleep(60)
    assert {each.result.status for each in local} == {Status.SUCCESS}
    assert sum(each.result.status == Status.ENOMEM for each in remote) > 1700


async def test_timers_that_are_due_fire_in_one_round_of_a_busy_loop(mock_clock, nursery):
    timers, fired = Timers(0.2), []
    nursery.start_soon(timers.run)
    for number in range(1000):
        timers.start(lambda number=number: fired.append((number, trio.current_time())))
        mock_clock.jump(0.00001)
    while len(fired) < 1000:  # as a client that hits the cache does
        mock_clock.jump(0.0015)
        await trio.lowlevel.checkpoint()
    assert [number for number, _ in fired] == list(range(1000))
    assert all(0.1999 < time - 0.00001 * number < 0.205 for number, time in fired)


async def test_a_timer_that_another_starts_runs_its_whole_time(autojump_clock, nursery):
    timers, fired = Timers(0.25), []
    nursery.start_soon(timers.run)
    timers.start(lambda: timers.start(lambda: fired.append(trio.current_time())))
    await trio.sleep(1)
    assert fired == [0.5] and is_idle()


def test_pauses_double_up_to_the_longest_and_differ_between_nodes():
    first, second = (list(itertools.islice(back_off(Random(n), 1, 8), 6)) for n in (1, 2))
    assert first != second
    assert all(most / 2 <= each <= most for each, most in zip(first, [1, 2, 4, 8, 8, 8]))


async def test_registering_is_repeated_until_it_works_and_after_each_signal(
    autojump_clock, nursery
):
    times, again = [], Signal()

    async def register():
        times.append(trio.current_time())
        return len(times) >= 3

    nursery.start_soon(keep_registered, register, again, Random(1))
    await trio.sleep(100)
    assert len(times) == 3 and is_idle()
    again.set()
    await trio.sleep(100)
    assert len(times) == 4 and 100.02 <= times[-1] <= 100.2


async def test_a_channel_that_had_worked_is_reopened_without_the_old_pause(autojump_clock, nursery):
    lifetimes, opened, errors = iter([0] * 10 + [60, math.inf]), [], []

    async def serve():
        opened.append(trio.current_time())
        await trio.sleep(next(lifetimes))
        raise FabricError("the queue has failed")

    nursery.start_soon(keep_open, serve, errors.append, Random(1))
    await trio.sleep(1000)
    assert len(errors) == 11
    assert opened[10] - opened[9] >= 15 and opened[11] - opened[10] == pytest.approx(60)

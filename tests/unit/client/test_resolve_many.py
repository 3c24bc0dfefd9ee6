import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing

import libacm
from libacm import Gid, Lid, PathRecord, connection, dialling
from tests.fake_daemons import HELD_LID, RESOLVE, CDaemon, Daemon, Daemon2011, Scripted, hang
from tests.waiting import wait_for

NAMES = [f"host{number}" for number in range(1000)]
LIDS = list(range(10, 1010))


@pytest.fixture
def no_probe(monkeypatch):
    """On a busy machine any first answer may be slow, and the probe would spoil the counts."""
    monkeypatch.setattr(connection, "_PROBE_AFTER", 600)


def summary(outcomes):
    return [each.dlid if isinstance(each, PathRecord) else type(each) for each in outcomes]


@pytest.mark.parametrize("kind", [Daemon, CDaemon])
def test_an_outcome_for_each_destination_in_order(start, client, kind):
    expected = {
        "nobody": libacm.ResolveTimeout,
        "host2": 12,
        "": libacm.InvalidRequest,
        "192.0.2.3": 13,
        Lid(14): 14,
        "uncached": libacm.NoPath,
        Gid("fe80::f"): 15,
        PathRecord(dlid=16): 16,
        None: libacm.InvalidRequest,
    }
    ticks = []
    acm = client(start(kind()))
    outcomes = acm.resolve_many(iter([*expected] * 2), progress=lambda: ticks.append(1))
    assert summary(outcomes) == [*expected.values()] * 2
    assert len(ticks) == len(outcomes)
    assert acm.resolve_many([]) == []


def test_pipelines_to_ours(start, client, no_probe):
    daemon = start(Daemon())
    assert summary(client(daemon).resolve_many(NAMES)) == LIDS
    assert daemon.most_at_once > 100
    assert (len(daemon.requests), len(daemon.connections)) == (1000, 1)


def test_one_at_a_time_to_c_whatever_else_had_the_reply_bit(start, client, no_probe):
    daemon = start(CDaemon())
    acm = client(daemon)
    acm.query_sa(PathRecord(dlid=12))
    acm.perf()
    assert summary(acm.resolve_many(["host2"] * 3, source="stranger")) == [libacm.BadSource] * 3
    daemon.requests.clear()
    assert summary(acm.resolve_many(NAMES)) == LIDS
    assert daemon.hang_ups == 0
    assert sum(request[1] == RESOLVE for request in daemon.requests) == 1001  # one refusal


def test_one_at_a_time_after_2011_hangs_up(start, client, no_probe):
    daemon = start(Daemon2011())
    acm = client(daemon)
    for _ in range(2):
        assert summary(acm.resolve_many(NAMES[:300], source="host1")) == LIDS[:300]
    assert daemon.hang_ups == 1


def test_a_silent_first_destination_holds_up_no_other(start, client, monkeypatch):
    monkeypatch.setattr(connection, "_PROBE_TIMEOUT", 600)
    daemon, ticks = start(Daemon()), []

    def release_after_the_others():
        ticks.append(1)
        if len(ticks) == len(NAMES):
            daemon.release()

    outcomes = client(daemon).resolve_many(["held", *NAMES], progress=release_after_the_others)
    assert summary(outcomes) == [HELD_LID, *LIDS]
    assert sum(request[1] == RESOLVE for request in daemon.requests) == 1001
    wait_for(lambda: daemon.open_connections() == 1)


@pytest.mark.parametrize("kind", [CDaemon, Daemon2011])
def test_older_daemons_hang_up_on_the_probe_alone(start, client, kind):
    daemon = start(kind())
    with ThreadPoolExecutor() as threads:
        outcomes = threads.submit(client(daemon).resolve_many, ["held", *NAMES[:2]], "host1")
        wait_for(lambda: daemon.hang_ups and daemon.held and daemon.open_connections() == 1)
        assert len(daemon.requests) == 1
        daemon.release()
        assert summary(outcomes.result()) == [HELD_LID, *LIDS[:2]]
    assert daemon.hang_ups == (1 if kind is CDaemon else 2)  # 2011's reply bit is tried once


def test_without_a_source_to_borrow_the_rest_of_the_list_is_still_asked(start, client):
    outcomes = client(start(Daemon2011())).resolve_many(["host2", "192.0.2.3", "host4"])
    assert summary(outcomes) == [libacm.InvalidRequest, 13, libacm.InvalidRequest]


def test_no_deadlock_with_the_smallest_socket_buffers(start, client, run_folder, monkeypatch):
    class SmallSocket(socket.socket):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)

    monkeypatch.setattr(dialling.socket, "socket", SmallSocket)  # the fake daemon's too
    acm = client(start(Daemon(run_folder / "s")))
    assert summary(acm.resolve_many(NAMES, source="host1")) == LIDS


def test_a_restart_in_mid_list_loses_nothing(start, client, run_folder):
    daemons, ticks = [start(Daemon(run_folder / "s"))], []

    def restart_once():
        ticks.append(1)
        if len(ticks) == 100:
            daemons[0].stop()
            daemons.append(start(CDaemon(run_folder / "s")))

    assert summary(client(daemons[0]).resolve_many(NAMES, progress=restart_once)) == LIDS
    assert daemons[1].requests


def test_without_a_daemon_each_destination_gets_the_error(client, run_folder):
    outcomes = client(run_folder / "missing").resolve_many(["host2", "host3"])
    assert summary(outcomes) == [libacm.ServiceUnavailable] * 2


async def test_a_hanging_daemon_costs_one_time_out(start, autojump_clock, run_folder):
    async with libacm.aio.connect(start(Scripted(hang, run_folder / "s")).service, 5) as acm:
        assert summary(await acm.resolve_many(NAMES)) == [libacm.ServiceTimeout] * 1000
    assert trio.current_time() == pytest.approx(5)


async def test_the_time_out_is_for_lack_of_progress(start, mock_clock):
    daemon, answered = start(Daemon()), []

    def slowly():
        answered.append(1)
        mock_clock.jump(4)

    async def give_up_on_the_last():
        await trio.to_thread.run_sync(wait_for, lambda: len(answered) == 600)
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(5)

    async with libacm.aio.connect(daemon.service, 5) as acm, trio.open_nursery() as nursery:
        nursery.start_soon(give_up_on_the_last)
        outcomes = await acm.resolve_many([*NAMES[:2], "held", *NAMES[2:600]], progress=slowly)
    assert summary(outcomes) == [10, 11, libacm.ServiceTimeout, *LIDS[2:600]]

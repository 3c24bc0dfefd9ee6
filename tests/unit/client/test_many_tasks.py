"""Many tasks on one async client, under asyncio and under trio."""

import asyncio
import contextlib
import functools
import socket

import anyio
import pytest

import libacm
from libacm import limiter, pipeline
from libacm.connection import WINDOW
from libacm.pool import MAX_CONNECTIONS
from libacm.wire import Status
from tests.fake_daemons import HELD_LID, RESOLVE, CDaemon, Daemon, Scripted, hang, reply_to

MOST_CONNECTIONS = MAX_CONNECTIONS + limiter.MAX_EXTRA_CONNECTIONS


def under_both(test):
    @functools.wraps(test)
    def run(**fixtures):
        anyio.run(functools.partial(test, **fixtures), backend=fixtures["backend"])

    return run


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


async def until(condition):
    with anyio.fail_after(120):
        while not condition():
            await anyio.sleep(0.005)


class Calls(dict):
    """The LID, or the class of the error, for each destination that has been answered."""

    def start(self, tasks, acm, names):
        for name in names:
            tasks.start_soon(self._resolve, acm, name)
        return self

    async def _resolve(self, acm, name):
        try:
            self[name] = (await acm.resolve(name, "host1")).dlid
        except libacm.AcmError as error:
            self[name] = type(error)


def held(count):
    return [f"held{number}" for number in range(count)]


@pytest.mark.parametrize(("kind", "most"), [(Daemon, 2), (CDaemon, MOST_CONNECTIONS + 1)])
@under_both
async def test_each_task_gets_its_own_answer(start, backend, kind, most):
    daemon = start(kind())
    expected = {f"host{number}": number + 10 for number in range(500)}
    expected |= {"nobody": libacm.ResolveTimeout, "uncached": libacm.NoPath}
    async with libacm.aio.connect(daemon.service, 120) as acm, anyio.create_task_group() as tasks:
        calls = Calls().start(tasks, acm, expected)
    assert calls == expected
    assert len(daemon.connections) <= most
    assert sum(request[1] == RESOLVE for request in daemon.requests) == len(expected)
    await until(lambda: daemon.open_connections() == 0)


@under_both
async def test_10_000_slow_lookups_delay_no_hit(start, run_folder, backend):
    daemon = start(Daemon(run_folder / "s"))
    async with libacm.aio.connect(daemon.service, 200) as acm, anyio.create_task_group() as tasks:
        calls = Calls().start(tasks, acm, held(10_000))
        await until(lambda: len(daemon.held) == 10_000)
        assert (await acm.resolve("host2")).dlid == 12
        assert (await acm.perf()).error == 1
        assert not calls
        await anyio.to_thread.run_sync(daemon.release)
    assert list(calls.values()) == [HELD_LID] * 10_000
    assert len(daemon.connections) == 3


class SheddingDaemon(Daemon):
    """Refuses the first request for each name that begins with `held-shed`."""

    def __init__(self):
        self.shed = set()
        super().__init__()

    def answer(self, connection, request):
        name = request[-64:]
        if not name.startswith(b"held-shed") or name in self.shed:
            return super().answer(connection, request)
        self.shed.add(name)
        return connection.sendall(reply_to(request, status=Status.ENOMEM))


@under_both
async def test_shed_lookups_are_sent_again_a_window_at_a_time(start, backend):
    daemon = start(SheddingDaemon())
    names = [f"held-shed{number}" for number in range(2 * WINDOW)]
    async with libacm.aio.connect(daemon.service, 120) as acm, anyio.create_task_group() as tasks:
        Calls().start(tasks, acm, ["held"])
        await until(lambda: daemon.held)
        calls = Calls().start(tasks, acm, names)
        await until(lambda: len(daemon.shed) == len(names) and len(daemon.held) > WINDOW)
        assert (await acm.resolve("host2")).dlid == 12
        assert len(daemon.held) == WINDOW + 1
        await until(lambda: daemon.release() or len(calls) == len(names))
    assert calls == dict.fromkeys(names, HELD_LID)


@under_both
async def test_a_hit_passes_a_full_window(start, backend, monkeypatch):
    monkeypatch.setattr(pipeline, "LOCAL_WINDOW", 5)
    daemon = start(Daemon())
    async with libacm.aio.connect(daemon.service) as acm, anyio.create_task_group() as tasks:
        Calls().start(tasks, acm, held(6))
        await until(lambda: len(daemon.held) == 6)
        miss = Calls().start(tasks, acm, ["uncached"])
        await until(lambda: daemon.requests[-1][-64:].startswith(b"uncached"))
        assert (await acm.resolve("host2")).dlid == 12
        assert not miss
        daemon.release()
    assert miss == {"uncached": libacm.NoPath}


@under_both
async def test_cancelling_the_reading_task_leaves_the_others_served(start, backend):
    daemon = start(Daemon())
    async with libacm.aio.connect(daemon.service) as acm, anyio.create_task_group() as tasks:
        async with anyio.create_task_group() as cancelled:
            Calls().start(cancelled, acm, held(20))
            await until(lambda: len(daemon.held) == 20)
            calls = Calls().start(tasks, acm, ["held-last"])
            await until(lambda: len(daemon.held) == 21)
            cancelled.cancel_scope.cancel()
        daemon.release()
    assert calls == {"held-last": HELD_LID}


@pytest.mark.parametrize("kind", [Daemon, CDaemon])
def test_asyncios_own_cancellation(start, kind):
    daemon = start(kind())

    async def main():
        async with libacm.aio.connect(daemon.service) as acm:
            calls = [asyncio.ensure_future(acm.resolve(name, "host1")) for name in held(100)]
            await until(lambda: len(daemon.held) >= 20)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            assert all(call.cancelled() for call in calls)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(acm.resolve("held", "host1"), 0.01)
            daemon.release()
            paths = await asyncio.gather(acm.resolve("host2"), acm.resolve("host3"))
            assert [path.dlid for path in paths] == [12, 13]

    asyncio.run(main())


@pytest.mark.parametrize("successor", [Daemon, CDaemon])
@under_both
async def test_a_restart_loses_no_waiting_task(start, run_folder, backend, successor):
    first = start(Daemon(run_folder / "s"))
    async with libacm.aio.connect(first.service, 120) as acm, anyio.create_task_group() as tasks:
        calls = Calls().start(tasks, acm, held(12))
        await until(lambda: len(first.held) == 12)
        second = start(successor(run_folder / "s"))
        first.stop()
        await until(lambda: len(second.held) == 12)
        second.release()
    assert list(calls.values()) == [HELD_LID] * 12


@under_both
async def test_each_task_learns_of_a_missing_or_stuck_daemon(start, run_folder, backend):
    stuck = start(Scripted(hang, run_folder / "s")).service
    for service, timeout, error in (
        (run_folder / "missing", 120, libacm.ServiceUnavailable),
        (stuck, 0.1, libacm.ServiceTimeout),
    ):
        async with libacm.aio.Client(service, timeout) as acm, anyio.create_task_group() as tasks:
            calls = Calls().start(tasks, acm, held(50))
        assert list(calls.values()) == [error] * 50


@under_both
async def test_calls_under_way_outlive_aclose(start, backend):
    daemon = start(Daemon())
    async with anyio.create_task_group() as tasks:
        async with libacm.aio.connect(daemon.service) as acm:
            calls = Calls().start(tasks, acm, held(5))
            await until(lambda: len(daemon.held) == 5)
        with pytest.raises(libacm.ServiceUnavailable, match="closed"):
            await acm.resolve("host2")
        daemon.release()
    assert list(calls.values()) == [HELD_LID] * 5
    await until(lambda: daemon.open_connections() == 0)


@under_both
async def test_connections_to_c_are_added_while_all_are_stalled(start, backend):
    daemon = start(CDaemon())
    async with libacm.aio.connect(daemon.service, 120) as acm, anyio.create_task_group() as tasks:
        calls = Calls().start(tasks, acm, held(30))
        await until(lambda: len(daemon.held) == 30)
        assert (await acm.resolve("host2")).dlid == 12
        daemon.release()
        await until(lambda: len(calls) == 30 and daemon.open_connections() == MAX_CONNECTIONS)


@under_both
async def test_abandoned_requests_count_until_c_has_answered_them(start, backend):
    daemon = start(CDaemon())
    async with libacm.aio.connect(daemon.service, 120) as acm:
        async with anyio.create_task_group() as tasks:
            Calls().start(tasks, acm, held(200))
            await until(lambda: len(daemon.held) == MOST_CONNECTIONS)
            tasks.cancel_scope.cancel()
        with anyio.move_on_after(0.1) as waiting:
            await acm.resolve("host2")
        assert waiting.cancelled_caught and len(daemon.held) == MOST_CONNECTIONS
        daemon.release()
        assert (await acm.resolve("host2")).dlid == 12


@under_both
async def test_no_connection_is_added_without_one_of_the_nodes_permits(start, backend, monkeypatch):
    daemon = start(CDaemon())
    monkeypatch.setattr(limiter, "_PERMIT", f"\0{daemon.service}-")
    with contextlib.ExitStack() as others:
        for number in range(256):
            others.enter_context(socket.socket(socket.AF_UNIX)).bind(
                f"{limiter._PERMIT}{number:02x}"
            )
        async with libacm.aio.connect(daemon.service) as acm, anyio.create_task_group() as tasks:
            Calls().start(tasks, acm, held(10))
            await until(lambda: len(daemon.held) == MAX_CONNECTIONS)
            await anyio.sleep(0.1)
            assert len(daemon.held) == MAX_CONNECTIONS
            others.close()
            await until(lambda: len(daemon.held) == 10)
            daemon.release()

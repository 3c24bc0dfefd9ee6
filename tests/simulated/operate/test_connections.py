"""Whoever connects to the control socket or the metrics listener harms nobody else."""

import contextlib
import os

import pytest
import trio
import trio.testing

from ibacm.admin import scrapes
from ibacm.admin import server as control
from ibacm.admin.connections import MAX_CONNECTIONS, MAX_PER_PEER, TIMEOUT
from ibacm.admin.protocol import MAX_ADDRESSES, MAX_REQUEST, Command, Request
from tests.simulated.operate.desk import preloaded, read_all

STRANGER, OTHER_STRANGER = os.geteuid() + 1, os.geteuid() + 2
LIST, STATUS = Request(Command.LIST).encode(), Request(Command.STATUS).encode()


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.01)


async def test_anyone_reads_but_only_root_and_the_owner_change(desk, mock_clock, become):
    await desk.open(hosts=preloaded(1))
    become(STRANGER)
    for command in Command.FLUSH, Command.DROP, Command.RELOAD, Command.RESTART:
        assert (await desk.ask(command))[0]["error"] == "not permitted"
    assert (await desk.status())["pid"] == os.getpid()
    assert set(await desk.rows()) == {"node0"}
    for user in 0, os.geteuid():
        become(user)
        assert "result" in (await desk.ask(Command.RELOAD))[0]
        assert await desk.flush() == 1


@pytest.mark.parametrize(
    ("request_", "error"),
    [
        (b"2 - status\n", "other version"),
        (b"2 - restart\n", "failed"),  # understood, but this host is simulated
        (b"\n", "other version"),
        (b"1 -\n", "bad request"),
        (b"1 - halt\n", "bad request"),
        (b"1 - flush zz\n", "bad request"),
        (b"1 - flush 09ff\n", "bad request"),
        (b"1 - flush" + b" 0161" * (MAX_ADDRESSES + 1) + b"\n", "bad request"),
        (b"1 - flush ".ljust(MAX_REQUEST), "bad request"),
        (b"1 elsewhere flush\n", "no such host"),
    ],
    ids=lambda value: ascii(value[:16]),
)
async def test_a_bad_request_is_refused_and_changes_nothing(desk, mock_clock, request_, error):
    await desk.open(hosts=preloaded(1))
    assert [reply["error"] for reply in await desk.replies(request_)] == [error]
    assert set(await desk.rows()) == {"node0"}


async def test_a_request_may_come_a_byte_at_a_time(desk, mock_clock):
    await desk.open()
    stream = await desk.connect()
    for byte in STATUS:
        await trio.testing.wait_all_tasks_blocked()
        await stream.send_all(bytes([byte]))
    assert b'"uptime_seconds"' in await read_all(stream)


async def test_a_user_with_many_connections_loses_only_those(desk, become, mock_clock):
    await desk.open()
    waiting = []
    for user in 0, OTHER_STRANGER:
        become(user)
        waiting.append(await desk.connect())
        await settle()
    become(STRANGER)
    flood = [await desk.connect() for _ in range(100)]
    await settle()
    closed = [stream.socket.is_readable() for stream in flood]
    assert closed == [False] * MAX_PER_PEER + [True] * (100 - MAX_PER_PEER)
    for stream in waiting:
        await stream.send_all(STATUS)
        assert b'"result"' in await read_all(stream)
    for user in 0, OTHER_STRANGER:
        become(user)
        assert (await desk.status())["clients"] == 0
    become(STRANGER)
    mock_clock.jump(TIMEOUT)
    await settle()
    assert (await desk.status())["clients"] == 0


async def test_many_users_together_cannot_keep_root_out(desk, become, mock_clock, monkeypatch):
    await desk.open()
    for number in range(MAX_CONNECTIONS):
        become(STRANGER + number)
        await desk.connect()
        await settle()
    monkeypatch.setattr("ib_acme.control._PAUSES", (0, 0))
    refused = await desk.acme("status")
    assert (refused.status, "too many" in refused.err) == (3, True)
    become(0)
    assert (await desk.acme("status")).status == 0


async def test_those_who_neither_ask_nor_read_delay_nobody_and_are_dropped(desk, mock_clock):
    await desk.open(hosts=preloaded(10_000))
    mute = [await desk.connect(b"1 - sta"), await desk.dial_metrics(b"GET /metr")]
    deaf = await desk.connect(LIST)
    await settle()
    assert (await desk.acme("-f", "n", "-d", "host1")).status == 0
    assert (await desk.scrape())[0].startswith("HTTP/1.1 200")
    assert not any(stream.socket.is_readable() for stream in mute)
    mock_clock.jump(TIMEOUT)
    await settle()
    assert [await read_all(stream) for stream in mute] == [b"", b""]
    assert b'"result"' not in await read_all(deaf)


async def test_a_stranger_who_reads_slowly_is_dropped_in_the_end(
    desk, become, mock_clock, monkeypatch
):
    monkeypatch.setattr(control, "CONNECTION_TIMEOUT", TIMEOUT / 2)
    await desk.open(hosts=preloaded(10_000))
    streams = []
    for user in 0, STRANGER:
        become(user)
        streams.append(await desk.connect(LIST))
        await settle()
    mock_clock.jump(TIMEOUT / 2)
    assert [b'"result"' in await read_all(stream) for stream in streams] == [True, False]


async def test_one_machines_idle_connections_do_not_keep_a_scraper_out(desk, mock_clock):
    await desk.open()
    async with contextlib.AsyncExitStack() as idle:
        for _ in range(3 * MAX_CONNECTIONS):
            await idle.enter_async_context(
                await trio.open_tcp_stream(
                    "127.0.0.1", desk.metrics_port, local_address="127.0.0.2"
                )
            )
            await settle()
        assert "ibacm_up 1.0" in (await desk.scrape())[1]


@pytest.mark.parametrize(
    ("request_", "status", "has_metrics"),
    [
        (b"GET /metrics?x=1 HTTP/1.0\r\n\r\n", 200, True),
        (b"GET /metrics HTTP/1.1\nHost: typed-into-nc\n\n", 200, True),
        (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200, False),
        (b"GET / HTTP/1.1\r\n\r\n", 404, False),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405, False),
        (b"1 - flush\r\n\r\n", 400, False),
        (b"GET /metrics HTTP/1.1\r\nX: ".ljust(scrapes.MAX_HEAD), 400, False),
    ],
    ids=lambda value: ascii(value)[:24],
)
async def test_http(desk, mock_clock, request_, status, has_metrics):
    await desk.open()
    head, body = await desk.scrape(request_)
    assert (int(head.split()[1]), "ibacm_up" in body) == (status, has_metrics)


async def test_nothing_wakes_the_daemon_once_the_connections_have_closed(desk, mock_clock):
    await desk.open(announce=False)
    await desk.status()
    await desk.scrape()
    mock_clock.jump(1)  # what starting left behind
    await settle()
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")

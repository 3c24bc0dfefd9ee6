"""What the daemon says of its entries, and what a flush and a reload do to them."""

import attrs
import pytest
import trio
import trio.testing

from ibacm.admin import entries
from ibacm.admin.protocol import Command, Request
from libacm.addresses import Address
from libacm.path import PathRecord
from tests.cluster import named
from tests.simulated.operate.desk import preloaded, read_all


async def test_each_origin_is_named(desk, mock_clock):
    first, asked, overheard, silent, listed = (desk.cluster.add() for _ in range(5))
    first.machine.neighbours[Address.of("192.0.2.4")] = silent.gid
    host = await desk.open(first, hosts={"listed": listed.gid})
    await asked.start()
    await overheard.start()
    await host.path("host2")
    await overheard.path("host2")
    await host.path("192.0.2.4")
    rows = await desk.rows()
    assert {
        name: (row.state, row.address_origin, row.route_origin) for name, row in rows.items()
    } == {
        "host2": ("READY", "peer", "SA"),
        "host3": ("ADDR_RESOLVED", "overheard", None),
        "192.0.2.4": ("READY", "neighbour table", "SA"),
        "listed": ("ADDR_RESOLVED", "preloaded", None),
    }


async def test_an_entry_has_its_age_and_hits_and_is_not_ready_once_expired(desk, mock_clock):
    host = await desk.open(route_timeout=1, addr_timeout=2)
    await desk.cluster.add().start(announce=False)
    for _ in range(3):
        await host.path("host2")
    await host.path(12)
    mock_clock.jump(30)
    row = (await desk.rows())["host2"]
    assert (row.state, row.hits, row.age) == ("READY", 2, 30)
    for _ in "route", "address":
        mock_clock.jump(50)
        assert await desk.states() == {"host2": "EXPIRED", "12": "EXPIRED"}
    counts = (await desk.status())["endpoints"][0]["entries"]
    assert (counts["READY"], counts["EXPIRED"]) == (3, 2)


async def test_an_entry_is_suspect_from_a_port_event_until_it_is_used(desk, mock_clock):
    host = await desk.open()
    await desk.cluster.add().start()
    await host.path(12)
    host.change()
    await trio.testing.wait_all_tasks_blocked()
    assert await desk.states() == {"12": "SUSPECT"}
    await host.path(12)
    assert await desk.states() == {"12": "READY"}


async def test_a_failure_shows_for_as_long_as_it_is_remembered(desk, mock_clock):
    host = await desk.open(negative_timeout=100)
    status = await host.status(99)
    row = (await desk.rows())["99"]
    assert (row.state, row.failure) == ("FAILED", status)
    mock_clock.jump(100)
    assert await desk.states() == {}


async def test_lookups_under_way_show_and_a_flush_still_gets_them_answered(desk, mock_clock):
    host = await desk.open(timeout=100_000)
    peer = await desk.cluster.add().start()
    desk.cluster.lose = lambda packet: True
    waiting = host.ask("host2"), host.ask(12)
    assert await desk.states() == {"host2": "QUERY_ADDR", "12": "QUERY_ROUTE"}
    desk.cluster.lose = None
    await desk.flush()
    mock_clock.autojump_threshold = 0
    assert [(await each).path.dlid for each in waiting] == [peer.lid] * 2


@pytest.mark.parametrize(
    ("flushed", "counted", "left"),
    [
        ((), 5, set()),
        (("HOST2",), 1, {"192.0.2.2", "12", "host3"}),
        (("192.0.2.2", "host3"), 2, {"host2", "12"}),
        ((12,), 4, {"host3"}),
        (("nobody", "host1"), 0, {"host2", "192.0.2.2", "12", "host3"}),
    ],
)
async def test_a_flush_forgets_what_it_names(desk, mock_clock, flushed, counted, left):
    host = await desk.open()
    await desk.cluster.start_hosts(2)
    for destination in "host2", "192.0.2.2", 12, "host3", PathRecord(dlid=12, qos_class=1):
        await host.path(destination)
    count = await desk.flush(*flushed)
    assert set(await desk.states()) == left
    assert count == counted
    assert host.ask("host1").status == 0


async def test_a_reload_keeps_entries_and_names_what_needs_a_restart(desk, mock_clock):
    host = await desk.open()
    await desk.cluster.add().start()
    await host.path("host2")
    options = attrs.evolve(desk.config.options, retries=7, min_mtu=1024)
    addresses = desk.config.addresses + named("alias")
    desk.config = attrs.evolve(desk.config, options=options, addresses=addresses)
    for changed in ["retries 7"], []:
        result = (await desk.ask(Command.RELOAD))[0]["result"]
        assert (result["changed"], result["needs_restart"]) == (changed, ["min_mtu 1024"])
    status = await desk.status()
    assert status["options"] == ["retries 7"]
    assert "alias" in status["endpoints"][0]["addresses"]
    assert await desk.states() == {"host2": "READY"}


async def test_48000_entries_are_walked_in_slices_however_many_ask(desk, mock_clock, monkeypatch):
    """Clients are served once in each round of trio's loop, so no round may hold much."""
    await desk.open(hosts=preloaded(48_000))
    looked_at, rounds = 0, []
    entry_of = entries.entry_of

    def counting(*arguments):
        nonlocal looked_at
        looked_at += 1
        return entry_of(*arguments)

    class Rounds(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            nonlocal looked_at
            rounds.append(looked_at)
            looked_at = 0

    monkeypatch.setattr(entries, "entry_of", counting)
    trio.lowlevel.add_instrument(Rounds())

    def largest_round(total):
        assert sum(rounds) + looked_at >= total
        largest = max(rounds)
        rounds.clear()
        return largest

    listing = await desk.ask(Command.LIST)
    assert sum(len(part["entries"]) for part in listing[:-1]) == 48_003
    assert largest_round(48_000) <= 200
    streams = [await desk.connect(Request(Command.STATUS).encode()) for _ in range(4)]
    for stream in streams:
        assert b'"ADDR_RESOLVED":48000' in await read_all(stream)
    assert largest_round(48_000) <= 400
    assert 'state="addr_resolved"} 48000.0' in (await desk.scrape())[1]
    assert largest_round(0) == 0  # nothing has changed, so nothing is counted again
    assert await desk.flush() == 48_000
    assert largest_round(48_000) <= 200


async def test_a_port_that_goes_during_a_listing_ends_it_cleanly(desk, mock_clock):
    host = await desk.open(hosts=preloaded(10_000))
    stream = await desk.connect(Request(Command.LIST).encode())
    await stream.receive_some(1)
    host.change(active=False)
    rest = await read_all(stream)
    assert rest.endswith(b'{"result":{}}\n')
    assert rest.count(b"ADDR_RESOLVED") < 10_000

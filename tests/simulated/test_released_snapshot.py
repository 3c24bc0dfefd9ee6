"""A snapshot with rows from every source, as a085791 wrote it, opens whole."""

import logging
import os
from pathlib import Path

import pytest
import trio

from ibacm.admin.entries import entry_of, keys_of, rows_of
from ibacm.config.options import Options
from libacm.addresses import Address, Gid
from tests.cluster import named
from tests.simulated.test_preloading import write_routes

# Of host1 at the end of `fill`, as written by that release. Never write it again.
FIXTURE = Path(__file__).parents[2] / "fixtures/snapshot-1-sources.bin"
GIDS = {number: Gid(f"fe80::200:0:0:{number}01") for number in range(1, 7)}
HOSTS = {"store": GIDS[4], "host3": GIDS[3], "tape": GIDS[4]}
OPTIONS = {"route_prefetch": "yes", "prefetch_spread": 0}
ROUTE_FILE = {"route_preload": "opensm_full_v1", "route_data_file": "routes"}
# The destination's LID and SL, and the origins of its address and of its route.
ENTRIES = {
    GIDS[2]: (12, 0, None, "table"),
    GIDS[4]: (14, 3, None, "preloaded"),
    "host2": (12, 0, "overheard", "table"),
    "store": (12, 0, "overheard", "table"),  # against its line
    "host3": (13, 0, "preloaded", "table"),  # a line that its owner has confirmed
    "tape": (14, 3, "preloaded", "preloaded"),
    "192.0.2.4": (14, 3, "neighbour table", "preloaded"),
    "host5": (15, 0, "peer", "SA"),
}


async def fill(cluster):
    """The table has hosts 1 to 3, and the route file adds host4. host6 is only overheard."""
    host1, host2, host3 = (cluster.add() for _ in range(3))
    await host1.start(hosts=HOSTS, **OPTIONS)
    await trio.sleep(1)
    _, host5, host6 = (cluster.add() for _ in range(3))
    write_routes(Path("routes"), [11, 12, 13, 14])
    text = Path("routes").read_text()
    for lid in "0x000b", "0x000c", "0x000d":
        text = text.replace(f"{lid} : 3", f"{lid} : 0")
    Path("routes").write_text(text)
    os.utime("routes", (1, 1))
    options = Options(**cluster.options, **OPTIONS, **ROUTE_FILE)
    await host1.reload(options=options)
    host1.machine.neighbours[Address.of("192.0.2.4")] = GIDS[4]
    await host2.start(addresses=named("host2", "store"), announce=True)
    for node in host3, host6:
        await node.start(addresses=named(node.name), announce=True)
    await host5.start()
    await trio.sleep(2)
    for destination in ENTRIES:
        await host1.path(destination)
    return host1


def origins(node):
    endpoint, now = node.endpoints[0], trio.current_time()
    entries = list(filter(None, (entry_of(endpoint, key, now) for key in keys_of(endpoint))))
    return {
        str(entry.key.address): (row.address_origin, row.route_origin)
        for entry, row in zip(entries, rows_of(endpoint, entries))
    }


@pytest.fixture
async def restored(cluster, inline_threads, tmp_path, monkeypatch):
    """With the SA and the peers cut off, so that all that host1 knows is from the snapshot."""
    monkeypatch.chdir(tmp_path)  # the snapshot names the route file
    host1 = await fill(cluster)
    await host1.stop()
    await host1.start(snapshot=FIXTURE.read_bytes(), hosts=HOSTS, **OPTIONS, **ROUTE_FILE)
    await trio.sleep(1)
    assert host1.log.lines(level=logging.WARNING) == []
    cluster.subnet.loss = 1
    return host1


async def test_each_row_is_served_at_once_and_keeps_its_origin(autojump_clock, restored):
    listed = origins(restored)
    for destination, wanted in ENTRIES.items():
        path = restored.ask(destination).path
        assert (path.dlid, path.sl, *listed[str(destination)]) == wanted, destination
    assert listed["host6"] == ("overheard", None)
    assert restored.statistics.stale_answers == 0


async def test_the_table_is_not_fetched_again(autojump_clock, cluster, restored):
    assert cluster.subnet.sa.table_queries == 1
    (fetch,) = restored.daemon.resolver.devices.ports[0].prefetcher.fetches()
    assert fetch.rows == 3 and fetch.due_in > 500


async def test_the_overruled_line_stays_so_when_its_row_expires(autojump_clock, cluster, restored):
    cluster.subnet.loss = 0
    await trio.sleep(25 * 3600)
    await restored.reload()
    assert (await restored.path("store")).dlid == 12

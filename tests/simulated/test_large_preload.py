"""A full subnet's preload files, at the daemon's real limits."""

import trio

from libacm.addresses import Gid
from libacm.wire import Status
from tests.simulated.world import run_inline

PORTS, ABSENT = 48_000, 40_000
FIRST_LID = 1000


def gid(number):
    return Gid((0xFE80 << 112 | 0x0002_C903_00A0_0000 + number).to_bytes(16, "big"))


def addresses(number):
    return f"node{number}", f"node{number}-ib", f"198.18.{number >> 8}.{number & 255}"


def write_routes(file, node):
    ports = [*((FIRST_LID + number, gid(number)) for number in range(PORTS)), (node.lid, node.gid)]
    header = 'Channel Adapter 0x{}, base LID {}, "n", port 1\n# LID  : SL : MTU : RATE\n'
    file.write_text(
        "".join(header.format(port.packed[8:].hex(), lid) for lid, port in ports)
        + "".join(f"{lid:#06x} : 0 : 4 : 3\n" for lid, _ in ports)
    )
    return {"route_preload": "opensm_full_v1", "route_data_file": str(file)}


async def test_lookups_and_failures_evict_no_preload(
    autojump_clock, cluster, tmp_path, monkeypatch
):
    """With a LID, a GID and three addresses for each port, 240,000 destinations are preloaded."""
    monkeypatch.setattr(trio.to_thread, "run_sync", run_inline)
    node = cluster.add()
    hosts = {each: port for n, port in enumerate(map(gid, range(PORTS))) for each in addresses(n)}
    await node.start(hosts=hosts, negative_timeout=3600, **write_routes(tmp_path / "routes", node))
    absent = [node.ask(gid(number)) for number in range(PORTS, PORTS + ABSENT)]
    assert (await absent[1000]).status == Status.ENODATA

    def is_cached(form, lid):
        pending = node.ask(form, "host1" if isinstance(form, str) else None, nodelay=True)
        return pending.answers and pending.status == 0 and pending.path.dlid == lid

    evicted = [
        form
        for number in range(0, PORTS, 47)
        for form in (gid(number), FIRST_LID + number, *addresses(number))
        if not is_cached(form, FIRST_LID + number)
    ]
    node.change(active=False)  # which ends the other lookups at once
    assert len(evicted) == 0

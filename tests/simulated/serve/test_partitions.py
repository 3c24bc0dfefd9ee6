"""What librdmacm leaves out: the job's service ID, and in `rdma_resolve_route` its P_Key."""

import pytest

from ibacm.cache.policy import Caller
from ibacm.serve import callers
from libacm.wire import Status
from tests.messages import lookup, path, resolve
from tests.served_cluster import BLUE, open_site, settle

GREEN = 0x8003  # no host has an address in it


def between(site, tid=0, **fields):
    return resolve(path(sgid=site.host1.gid, dgid=site.host2.gid, **fields), tid=tid)


@pytest.mark.parametrize("pkeys", [(0xFFFF, BLUE), (0xFFFF, 0, GREEN), (0x7FFF, BLUE)])
async def test_it_is_declined_on_a_port_with_several_partitions(
    autojump_clock, site, client, pkeys
):
    site.host1.change(pkeys=pkeys)
    await settle()
    assert (await client.ask(between(site))).status == Status.ENODATA
    assert (site.host1.counters.error, site.host1.path_queries()) == (0, [])


@pytest.mark.parametrize("pkeys", [(0xFFFF,), (0xFFFF, 0, 0x8000), (0x7FFF, 0xFFFF)])
async def test_it_is_answered_until_the_port_gains_a_partition(autojump_clock, site, client, pkeys):
    site.host1.change(pkeys=pkeys)
    await settle()
    for _ in range(3):
        assert (await client.ask(between(site))).path.dlid == site.host2.lid
    site.host1.change(pkeys=(*pkeys, GREEN))
    assert (await client.ask(between(site))).status == Status.ENODATA


@pytest.mark.parametrize(
    ("asked", "pkey"),
    [
        pytest.param({"reversible": True, "num_paths": 1}, 0xFFFF, id="ib_acme -f g"),
        pytest.param({"tid": 1}, 0xFFFF, id="libacm, with a bare record"),
        pytest.param({"pkey": BLUE}, BLUE, id="a job's own hint"),
    ],
)
async def test_others_are_answered_and_change_nothing(autojump_clock, site, client, asked, pkey):
    for _ in range(3):
        assert (await client.ask(between(site, **asked))).path.pkey == pkey
    assert (await client.ask(between(site))).status == Status.ENODATA


@pytest.mark.parametrize("form", ["by IP address", "by GIDs"])
async def test_under_qos_by_service_id_only_jobs_are_declined(autojump_clock, monkeypatch, form):
    def request(tid):
        if form == "by IP address":
            return lookup("192.0.2.2", None, tid=tid)
        return between(site, tid, pkey=BLUE)

    async with open_site(route_key="service_id") as site:
        client = await site.connect()
        for _ in range(3):
            assert (await client.ask(request(tid=1))).path.dlid == site.host2.lid
            assert (await client.ask(request(tid=0))).status == Status.ENODATA
        assert site.host1.counters.error == 0
        ipoib = await site.host1.ask(site.host2.gid, caller=Caller.KERNEL)
        assert ipoib.answers[0].entry

        monkeypatch.setattr(callers, "process_name", lambda pid: "ib_acme")
        site.host1.daemon.context.usage.slots.clear()
        c_tool = await site.connect()
        assert (await c_tool.ask(request(tid=0))).path.dlid == site.host2.lid
        assert (await client.ask(request(tid=0))).status == Status.ENODATA

"""Clients whose address is not loopback's have a share of their own, and are closed when idle."""

import os
import resource
import socket

import pytest
import trio

from libacm.wire import Status
from tests.messages import PERF_QUERY, lookup, message, resolve
from tests.served_cluster import Connection, open_site

REMOTE, LOCAL = "192.0.2.1", "127.0.0.1"
HOST2, NOBODY, PING = lookup("host2"), lookup("nobody"), message(PERF_QUERY)


def open_tcp_site(**limits):
    return open_site(tcp="::", limits=limits, timeout=20_000, retries=9, resolve_depth=100)


async def visit(site, ip):
    client = await site.connect(ip)
    await client.ask(PING)
    return client


@pytest.mark.parametrize(
    ("ip", "status"),
    [(REMOTE, 1), ("2001:db8::1", 1), (LOCAL, 0), ("127.9.9.9", 0), ("::1", 0)],
)
async def test_who_is_remote(mock_clock, ip, status):
    async with open_tcp_site(remote_requests=0) as site:
        assert (await (await site.connect(ip)).ask(HOST2)).status == status


@pytest.mark.parametrize("limit", [{"remote_requests": 4}, {"remote_lookups": 2}])
async def test_they_use_up_only_their_own_share(mock_clock, limit):
    async with open_tcp_site(requests=2, lookups=1, clients=1, **limit) as site:
        remote, local = await visit(site, REMOTE), await visit(site, LOCAL)
        await remote.send(lookup("nobody1"), lookup("nobody2"))
        assert (await remote.ask(lookup("nobody3"))).status == Status.ENOMEM
        assert (await local.ask(HOST2)).path.dlid == 12
        assert (await (await visit(site, REMOTE)).ask(HOST2)).path.dlid == 12


async def test_they_displace_no_local_cache_entry(mock_clock):
    async with open_tcp_site(entries=4) as site:  # three are our own addresses
        await site.cluster.start_hosts(6)
        remote, local = await visit(site, REMOTE), await visit(site, LOCAL)
        await local.ask(HOST2)
        for number in range(3, 9):
            assert (await remote.ask(lookup(f"host{number}"))).path.dlid == 10 + number
        asked = site.host1.counters.addr_query
        await local.ask(HOST2)
        assert site.host1.counters.addr_query == asked
        await remote.ask(lookup("host3"))  # which the remote client's later names displaced
        assert site.host1.counters.addr_query == asked + 1


async def test_one_too_many_closes_the_longest_idle(mock_clock):
    async with open_tcp_site(remote_clients=2) as site:
        local = await visit(site, LOCAL)
        first, second = await visit(site, REMOTE), await visit(site, REMOTE)
        await first.ask(PING)
        third = await visit(site, REMOTE)
        assert await second.is_hung_up_on()
        for client in local, first, third:
            assert (await client.ask(PING)).status == 0


async def test_idle_ones_are_closed_but_not_busy_or_local_ones(mock_clock):
    async with open_tcp_site() as site:
        local = await visit(site, LOCAL)
        silent, trickling, busy, waiting = [await visit(site, REMOTE) for _ in range(4)]
        await waiting.ask(NOBODY + PING)
        mock_clock.jump(59)
        await trickling.send(PING[:9])
        await busy.ask(PING)
        assert site.client_count == 5
        mock_clock.jump(2)
        assert await silent.is_hung_up_on()
        assert await trickling.is_hung_up_on()
        for client in local, busy, waiting:
            assert (await client.ask(PING)).opcode == 0x82


async def test_they_give_up_their_descriptors_to_local_clients(mock_clock):
    async with open_tcp_site() as site:
        remote = await visit(site, REMOTE)
        local = Connection(trio.socket.socket())
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        with socket.socket() as probe:
            lowest_free = probe.fileno()
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, before[1]))
        try:
            await local.socket.connect((LOCAL, site.listener.getsockname()[1]))
            assert (await local.ask(HOST2)).path.dlid == 12
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
            local.close()
        assert await remote.is_hung_up_on()


async def test_hundreds_of_them_get_the_turns_of_one_local_client(mock_clock):
    async with open_tcp_site() as site:
        local = await visit(site, LOCAL)
        remotes = [await visit(site, REMOTE) for _ in range(200)]
        for remote in remotes:
            os.write(remote.socket.fileno(), resolve() * 30)
        os.write(local.socket.fileno(), PING)
        (reply,) = await local.receive()
        assert int.from_bytes(reply.body[8:16], "big") < 100 * 30
        assert len(await remotes[-1].receive(30)) == 30

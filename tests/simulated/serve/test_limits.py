"""Past a limit a request gets ENOMEM at once, and its connection stays."""

import trio

from ibacm.base.limits import Limits
from libacm.wire import Status
from tests.messages import NODELAY, PERF_QUERY, QUERY_SA, lookup, message, path, resolve
from tests.served_cluster import open_site, settle

HOST2 = lookup("host2")
NOBODY = lookup("nobody")


async def check_refused(client, request=HOST2):
    with trio.fail_after(0.001):
        assert (await client.ask(request)).status == Status.ENOMEM


async def keep_waiting(site, *requests):
    client = await site.connect()
    await client.send(*requests)
    await settle()
    return client


async def check_served_after(client, waiting):
    assert {reply.status for reply in await client.receive(waiting)} == {Status.ETIMEDOUT}
    assert (await client.ask(HOST2)).path.dlid == 12


def test_the_limits_are_above_what_48000_ports_need():
    limits = Limits()
    pipelined = limits.requests // 2
    assert min(limits.clients, limits.requests_per_client, pipelined, limits.lookups) > 49_151
    assert limits.entries > 5 * 49_151  # a name, IPv4, IPv6, the LID and the GID


async def test_clients(autojump_clock):
    async with open_site(limits={"clients": 2}) as site:
        first, second, surplus, last = [await site.connect() for _ in range(4)]
        assert (await first.ask(HOST2)).path.dlid == 12
        await check_refused(surplus)
        assert (await surplus.ask(message(PERF_QUERY))).status == 0
        second.close()
        await settle()
        assert (await surplus.ask(HOST2)).path.dlid == 12
        await check_refused(last)
        for client in first, last:
            client.close()
        await settle()
        await site.check_bystander()


async def test_requests_for_each_client(autojump_clock):
    async with open_site(limits={"requests_per_client": 10}) as site:
        client = await keep_waiting(site, NOBODY * 10)
        await check_refused(client)
        assert site.host1.counters[:2] == (1, 11)
        await site.check_bystander()
        await check_served_after(client, 10)


async def test_those_who_pipeline_leave_half_the_requests_to_the_others(autojump_clock):
    async with open_site(limits={"requests": 10}) as site:
        greedy = await keep_waiting(site, NOBODY * 5)
        await check_refused(greedy)
        await site.check_bystander()
        modest = [await keep_waiting(site, NOBODY) for _ in range(5)]
        late = await site.connect()
        await check_refused(late)
        assert (await late.ask(lookup("host3"))).path.dlid == 13, "a repeat needs no room"
        await check_served_after(greedy, 5)
        await check_served_after(modest[0], 1)


async def test_the_requests_of_vanished_clients_are_given_back(autojump_clock):
    async with open_site(limits={"requests": 4}) as site:
        for _ in range(4):
            (await keep_waiting(site, NOBODY)).close()
        client = await site.connect()
        await check_refused(client)
        await trio.sleep(30)
        await client.send(NOBODY * 2)
        await check_served_after(client, 2)


async def test_unsent_bytes(autojump_clock):
    async with open_site(limits={"unsent_bytes": 1000}) as site:
        client = await site.connect()
        await client.stuff(message(PERF_QUERY), batch=10)
        (held,) = site.host1.daemon.server._clients.values()
        assert 1000 <= len(held.unsent) < 1000 + 72
        assert len(held.unread) <= 4096


async def test_answers_that_lie_unread_shorten_pipelines(autojump_clock):
    limits = {"unsent_bytes": 1000, "requests": 2000, "short_pipeline": 5}
    async with open_site(limits=limits) as site:
        site.cluster.subnet.delay = lambda: 0.1
        deaf = []
        for lid in 11, 12, 13:
            deaf.append(await keep_waiting(site, resolve(path(dlid=lid)) * 1000))
            await trio.sleep(1)
        client = await keep_waiting(site, NOBODY * 5)
        await check_refused(client)
        await site.check_bystander()
        await check_served_after(client, 5)

        assert all(reply.path.dlid == 11 for reply in await deaf[0].receive(1000))
        for each in deaf:
            each.close()
        await settle()
        await client.send(lookup("nobody-else") * 1000)
        await check_served_after(client, 1000)


async def test_lookups(autojump_clock):
    async with open_site(limits={"lookups": 2}) as site:
        await site.check_bystander()
        client = await keep_waiting(site, lookup("nobody1"), lookup("nobody2"))
        for request in HOST2, lookup("host2", flags=NODELAY), resolve(path(QUERY_SA, dlid=12)):
            await check_refused(client, request)
        assert (await client.ask(lookup("HOST3"))).path.dlid == 13, "a hit needs no lookup"
        await client.send(lookup("nobody1"))  # nor does joining one
        await check_served_after(client, 3)

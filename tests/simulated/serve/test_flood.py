"""100,000 absent names, on virtual time. The lab measures their memory, in a real process."""

import trio

from libacm.wire import Status
from tests.messages import NODELAY, QUERY_SA, lookup, path, resolve
from tests.served_cluster import settle

FLOOD = 100_000


async def test_a_live_name_resolves_within_5_s_of_a_flood(autojump_clock, site, client):
    await client.ask(lookup("host3"))
    kinds = {"pipelined": 0, "vanishing": 0, "nodelay": NODELAY, "pipelined-too": 0}
    floods = {
        kind: [lookup(f"{kind}{tid}", flags=flags, tid=tid) for tid in range(FLOOD // len(kinds))]
        for kind, flags in kinds.items()
    }
    vanishing = floods.pop("vanishing")

    async def flood(requests):
        with trio.fail_after(15):  # the time-outs of the last that are sent
            replies = await (await site.connect()).ask_all(requests)
        assert sorted(reply.tid for reply in replies) == list(range(len(requests)))
        assert all(reply.status for reply in replies)

    async with trio.open_nursery() as nursery:
        for requests in floods.values():
            nursery.start_soon(flood, requests)
        for start in range(0, len(vanishing), 25):
            rude = await site.connect()
            await rude.send(*vanishing[start : start + 25])
            rude.close()
        await settle()
        assert site.host1.counters.resolve == FLOOD + 1
        with trio.fail_after(1):
            assert (await client.ask(lookup("HOST3"))).path.dlid == 13
        with trio.fail_after(5):
            while (reply := await client.ask(lookup("host2"))).status == Status.ENOMEM:
                await trio.sleep(0.1)
        assert reply.path.dlid == 12


async def test_requests_in_a_crowd_get_whole_answers(autojump_clock, site, client):
    site.cluster.subnet.delay = lambda: 0.1
    requests = [lookup("host2", None)] * 5000 + [resolve(path(QUERY_SA, dlid=12))]
    replies = await client.ask_all(requests)
    assert {(len(reply.body), reply.path.dlid) for reply in replies} == {(144, 12), (72, 12)}
    assert (await client.ask(resolve())).status == Status.EDESTTYPE

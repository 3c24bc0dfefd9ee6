"""A hit is answered from the tables without being parsed, and nobody can tell."""

import sys

import attrs
import pytest
import trio

from ibacm.admin.entries import count_entries
from ibacm.base.host import InterfaceAddress
from ibacm.cache.keys import Key
from ibacm.serve import hits, protocol
from libacm.addresses import Address
from libacm.wire import Status
from tests.messages import (
    DESTINATION,
    NAME,
    PERF_QUERY,
    SOURCE,
    address,
    entry,
    lookup,
    message,
    path,
    resolve,
)
from tests.served_cluster import BLUE, line, open_site, settle

HOST2 = lookup("host2")


@pytest.fixture
def parsed(monkeypatch):
    """The requests that the hit loop did not answer."""
    seen, parse = [], protocol.parse_resolve

    def spy(request, remote):
        seen.append(request)
        return parse(request, remote)

    monkeypatch.setattr(protocol, "parse_resolve", spy)
    return seen


@pytest.fixture(params=["alone", "pipelined"])
def ask(request):
    """A lone request is read by the hit loop, and a pipelined one goes through the dispatcher."""

    async def pipelined(client, asked):
        replies = await client.ask_all([asked, message(PERF_QUERY)])
        return next(reply for reply in replies if reply.opcode == 0x81)

    return pipelined if request.param == "pipelined" else lambda client, asked: client.ask(asked)


async def make_hit(client, request, parsed):
    first = await client.ask(request)
    parsed.clear()
    assert (await client.ask(request), parsed) == (first, [])
    return first


async def reconfigure(node, **changes):
    await node.daemon.reconfigure(attrs.evolve(node.daemon.context.config, **changes))


async def test_hits_echo_the_tid_and_are_counted_exactly(autojump_clock, site, client, parsed, ask):
    first = await client.ask(HOST2)
    other = await site.connect()
    for tid in range(1, 51):
        assert await ask(other, lookup("host2", tid=tid)) == first._replace(tid=tid)
    assert parsed == [HOST2]
    blue, default = site.host1.endpoints
    assert site.host1.counters == default.info.counters.read() == (0, 51, 0, 1, 0, 1, 50)
    assert not any(blue.info.counters.read())
    assert default.cache.uses.hits(Key(Address.of("host2").key)) == 50


async def test_the_same_entries_under_another_header_are_no_hit(autojump_clock, client, parsed):
    await make_hit(client, HOST2, parsed)
    for position, value in (0, 2), (1, 9):
        changed = HOST2[:position] + bytes([value]) + HOST2[position + 1 :]
        await client.send(changed[:20])
        await settle()
        assert (await client.ask(changed[20:], sys.byteorder)).status == Status.EINVAL
        assert (await client.ask(changed, sys.byteorder)).status == Status.EINVAL


@pytest.mark.parametrize(
    ("option", "queries"), [("route_timeout", (1, 2)), ("addr_timeout", (2, 2))]
)
async def test_it_honours_expiry(autojump_clock, parsed, ask, option, queries):
    async with open_site(route_audit=0, **{option: 1}) as site:
        client = await site.connect()
        await make_hit(client, HOST2, parsed)
        site.cluster.subnet.sa.service_level = lambda query: 3
        await trio.sleep(59)
        assert ((await ask(client, HOST2)).path.sl, parsed) == (0, [])
        await trio.sleep(2)
        assert (await ask(client, HOST2)).path.sl == 3
        assert (site.host1.counters.addr_query, site.host1.counters.route_query) == queries


async def test_it_is_bounded_however_clients_vary_their_bytes(
    autojump_clock, site, client, monkeypatch
):
    monkeypatch.setattr(hits, "MOST_SHAPES", 10)
    layouts = site.host1.daemon.server.hits.client_layouts
    for junk in range(100):
        varied = resolve(entry(DESTINATION, NAME, b"host2\0%d" % junk))
        for request in varied, HOST2[:3] + bytes([junk]) + HOST2[4:]:
            assert (await client.ask(request)).path.dlid == 12
            assert sum(len(each.shapes) for known in layouts.values() for each in known) <= 10


@pytest.mark.parametrize(
    "request_for",
    [
        lambda node: resolve(path(dlid=node.lid)),
        lambda node: resolve(path(dgid=node.gid)),
        lambda node: lookup(f"HOST{node.lid - 10}"),
        lambda node: lookup(f"host{node.lid - 10}", None),
        lambda node: lookup(f"192.0.2.{node.lid - 10}", "192.0.2.1"),
        lambda node: lookup(f"192.0.2.{node.lid - 10}", None),
    ],
)
async def test_the_first_use_of_a_cached_route_is_a_hit(
    autojump_clock, site, client, parsed, ask, request_for
):
    for destination in "host3", "192.0.2.3":
        await site.host1.path(destination)
    await make_hit(client, request_for(site.host2), parsed)
    assert ((await ask(client, request_for(site.host3))).path.dlid, parsed) == (13, [])


async def test_a_hit_adds_its_entry_to_the_status(autojump_clock, site, client, parsed):
    await site.host1.path("host3")
    await make_hit(client, resolve(path(dlid=12)), parsed)
    endpoint, turn = site.host1.endpoints[1], trio.lowlevel.checkpoint
    before = await count_entries(endpoint, turn)
    await client.ask(resolve(path(dlid=13)))
    assert ((await count_entries(endpoint, turn))["READY"], parsed) == (before["READY"] + 1, [])


async def test_a_hit_that_is_due_an_audit_gets_one(autojump_clock, site, client, parsed):
    await make_hit(client, HOST2, parsed)
    site.cluster.subnet.sa.service_level = lambda query: 3
    await trio.sleep(61)
    assert (await client.ask(HOST2)).path.sl == 0
    await trio.sleep(1)
    assert (await client.ask(HOST2)).path.sl == 3


async def test_a_fault_in_a_hit_is_an_error_for_that_request_alone(
    autojump_clock, site, client, parsed, monkeypatch
):
    routed = lookup("192.0.2.2", None)
    await make_hit(client, routed, parsed)
    with monkeypatch.context() as patch:
        patch.setattr(site.host1.machine, "source_for", lambda _: 1 / 0)
        patch.setattr(site.host1.daemon.context.log, "exception", lambda _: None)
        assert (await client.ask(routed)).status == Status.EINVAL
    assert (await client.ask(routed)).path.dlid == 12


def test_the_loop_is_the_one_that_is_asked_for(hit_loop, monkeypatch):
    names = {"python": "ibacm.serve.hit_loop", "compiled": "ibacm.serve._hit_loop"}
    assert hits.choose_loop() is sys.modules[names[hit_loop]]
    monkeypatch.setattr(hits, "__version__", "9.9.9")
    assert hits.choose_loop() is sys.modules[names["python"]]


async def our_lid_changes(site):
    site.host1.change(lid=40)
    return {"slid": 40}


async def the_sm_restarts_with_another_policy(site):
    site.cluster.subnet.sa.service_level = lambda query: 7
    site.cluster.subnet.restart_sm()
    return {"sl": 7}


async def the_peer_is_heard_at_another_lid(site):
    site.host2.change(lid=50)
    await trio.sleep(1)
    site.host2.ask("host3")
    return {"dlid": 50}


async def the_name_moves(site):
    await site.host2.stop()
    await reconfigure(site.host3, addresses=(line("host2"),))
    site.host3.ask("nobody")
    return {"dlid": 13}


async def the_name_becomes_ours(site):
    await reconfigure(site.host1, addresses=(line("host1"), line("host2")))
    return {"dlid": 11}


async def the_entry_is_flushed(site):
    site.cluster.subnet.sa.service_level = lambda query: 7
    endpoint = site.host1.endpoints[1]
    endpoint.cache.flush(Key(Address.of("host2").key), trio.current_time())
    return {"sl": 7}


@pytest.mark.parametrize(
    "change",
    [
        our_lid_changes,
        the_sm_restarts_with_another_policy,
        the_peer_is_heard_at_another_lid,
        the_name_moves,
        the_name_becomes_ours,
        the_entry_is_flushed,
    ],
)
async def test_it_follows_the_path(autojump_clock, site, client, parsed, ask, change):
    before = await make_hit(client, HOST2, parsed)
    expected = await change(site)
    await trio.sleep(1)
    after = await ask(client, HOST2)
    assert {name: getattr(after.path, name) for name in expected} == expected
    assert after != before
    assert await make_hit(client, HOST2, parsed) == after


async def the_cable_is_pulled(site):
    site.host1.change(active=False)


async def the_partition_goes(site):
    site.host1.change(pkeys=(0xFFFF,))


async def the_source_is_no_longer_ours(site):
    await reconfigure(site.host1, addresses=(line("host1"), line("other-blue", BLUE)))


@pytest.mark.parametrize(
    "change", [the_cable_is_pulled, the_partition_goes, the_source_is_no_longer_ours]
)
async def test_it_goes_with_its_source(autojump_clock, site, client, parsed, change):
    request = lookup("host2-blue", "host1-blue")
    await make_hit(client, request, parsed)
    await change(site)
    await settle()
    assert (await client.ask(request)).status == Status.ESRCADDR


async def test_it_follows_the_choice_of_endpoint(autojump_clock, site, client, parsed):
    request = resolve(path(dlid=12))
    await reconfigure(site.host1, addresses=(line("host1-blue", BLUE),))
    site.host1.machine.interfaces.clear()
    site.host1.machine.note_network_change()
    await settle()
    assert (await make_hit(client, request, parsed)).path.pkey == BLUE
    await reconfigure(site.host1, addresses=(line("host1-blue", BLUE), line("host1")))
    assert (await client.ask(request)).path.pkey == 0xFFFF


async def test_a_new_route_key_parts_requests_that_shared_an_entry(
    autojump_clock, site, client, parsed
):
    request = resolve(path(dlid=12, service_id=5))
    site.cluster.subnet.sa.service_level = lambda query: query.service_id
    assert (await make_hit(client, request, parsed)).path.sl == 0
    options = attrs.evolve(site.host1.daemon.context.options, route_key="service_id")
    await reconfigure(site.host1, options=options)
    assert (await client.ask(request)).path.sl == 5


@pytest.mark.parametrize("during_the_lookup", [False, True])
async def test_the_source_follows_the_routing_table(
    autojump_clock, site, client, parsed, during_the_lookup
):
    machine, routed = site.host1.machine, lookup("192.0.2.2", None)
    machine.interfaces.append(InterfaceAddress(Address.of("192.0.2.101"), site.host1.gid, 0xFFFF))
    machine.note_network_change()
    await settle()
    await make_hit(client, HOST2, parsed)
    site.cluster.subnet.delay = lambda: 0.1
    await client.send(routed)
    await trio.sleep(0.01 if during_the_lookup else 1)

    machine.source_for = lambda destination: Address.of("192.0.2.101")
    machine.note_network_change()
    await settle()
    assert (await client.receive())[0].body[72:] == address(SOURCE, "192.0.2.1")
    assert (await client.ask(routed)).body[72:] == address(SOURCE, "192.0.2.101")
    assert (await client.ask(HOST2)).path.dlid == 12
    assert HOST2 not in parsed


async def test_overheard_requests_leave_it_alone(autojump_clock, site, client, parsed):
    options = attrs.evolve(site.host1.daemon.context.options, route_audit=0)
    await reconfigure(site.host1, options=options)
    await make_hit(client, HOST2, parsed)
    newcomers = await site.cluster.start_hosts(5)
    for node in site.host2, site.host3, *newcomers:
        await node.path("host1")
        await node.status("nobody")
    assert site.host1.endpoints[1].cache.addresses.get(Address.of("host8").key)
    assert ((await client.ask(HOST2)).path.dlid, parsed) == (12, [])

"""Whatever one client sends or leaves undone, it gets its answers and the others get theirs."""

import gc
import os
import socket
import sys

import pytest
import trio

from libacm.wire import Opcode, Status
from tests.messages import (
    DESTINATION,
    EP_QUERY,
    NODELAY,
    PERF_QUERY,
    RESOLVE,
    SOURCE,
    address,
    entry,
    lookup,
    message,
    resolve,
)
from tests.served_cluster import open_site, settle

HOST2 = lookup("host2")


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def baseline_of_descriptors():
    gc.collect()  # or what earlier tests left to the collector might be closed between two counts
    return open_descriptors()


async def test_requests_may_be_split_at_any_byte(autojump_clock, site, client):
    stream = lookup("host2", tid=1) + message(PERF_QUERY, tid=2) + lookup("host2", tid=3)
    await client.ask(HOST2)
    for cut in range(1, len(stream)):
        await client.send(stream[:cut])
        await site.check_bystander()
        await client.send(stream[cut:])
        first, second, third = await client.receive(3)
        assert (first.tid, second.tid, third.tid) == (1, 2, 3)
        assert (first.path.dlid, second.opcode, third.path.dlid) == (12, 0x82, 12)


async def test_a_request_may_come_a_byte_at_a_time(autojump_clock, client):
    for byte in HOST2:
        await client.send(bytes([byte]))
        await settle()
    assert (await client.receive())[0].path.dlid == 12


async def test_the_rest_of_a_request_is_never_taken_for_a_hit(autojump_clock, client):
    await client.ask(HOST2)
    await client.send(message(9, length=16 + len(HOST2)))
    await settle()
    assert (await client.ask(HOST2))[1:3] == (0x89, Status.EINVAL)


async def test_pipelined_requests_are_answered_as_they_finish(autojump_clock, client):
    names = ["nobody", *["host2", "host3"] * 1000]
    replies = await client.ask_all([lookup(name, tid=tid) for tid, name in enumerate(names)])
    last = replies.pop()
    assert (last.tid, last.status) == (0, Status.ETIMEDOUT)
    found = {reply.tid: reply.path.dlid for reply in replies}
    assert found == {tid: 13 - tid % 2 for tid in range(1, len(names))}


@pytest.mark.parametrize("opcode", [RESOLVE, PERF_QUERY, EP_QUERY, 9])
async def test_every_possible_length_is_answered(autojump_clock, site, client, opcode):
    body = HOST2[16:] + bytes(6 * 72)
    requests = [message(opcode, body[:size], tid=size) for size in range(len(body) + 1)]
    replies = await client.ask_all(requests)
    assert sorted(reply.tid for reply in replies) == list(range(577))
    if opcode == RESOLVE:
        assert all(reply.status == (10 if reply.tid < 144 else 0) for reply in replies)
    await site.check_bystander()


@pytest.mark.parametrize("opcode", [RESOLVE, PERF_QUERY])
@pytest.mark.parametrize("length", [0, 15, 593, 0x1010, 0xFFFF])
async def test_an_impossible_length_closes_once_earlier_requests_are_answered(
    autojump_clock, site, client, opcode, length
):
    await client.send(lookup("nobody", tid=7), message(opcode, length=length), HOST2)
    await site.check_bystander()
    assert (await client.receive())[0].tid == 7
    assert await client.is_hung_up_on()


async def test_every_version_and_opcode_is_answered(autojump_clock, site, client):
    for version in range(256):
        reply = await client.ask(message(RESOLVE, HOST2[16:], version=version))
        assert (reply.version, reply.status) == (
            1,
            Status.SUCCESS if version == 1 else Status.EINVAL,
        )
    for opcode in range(256):
        for order in {sys.byteorder} if opcode & 0x0F == RESOLVE else {"big", "little"}:
            request = message(opcode, HOST2[16:], data=b"\1\1", order=order, tid=opcode)
            reply = await client.ask(request, order)
            assert (reply.opcode, reply.tid) == (opcode | 0x80, opcode)
            is_known = opcode & 0x0F in (RESOLVE, PERF_QUERY, EP_QUERY, Opcode.NODE_QUERY)
            assert reply.status == (Status.SUCCESS if is_known else Status.EINVAL)
    await site.check_bystander()


async def test_every_entry_type_is_answered(autojump_clock, site, client):
    """The first entry is ignored, so that a path is just another wrong type."""
    unknown = [0, *range(6, 0x120), 0x1000, 0x8001, 0xFFFF]
    for flag, status in (SOURCE, Status.ESRCTYPE), (DESTINATION, Status.EDESTTYPE):
        other = address(SOURCE + DESTINATION - flag, "host1")
        replies = await client.ask_all(
            [resolve(other, entry(flag, kind, b"x")) for kind in unknown]
        )
        assert {reply.status for reply in replies} == {status}
    for kind in range(1, 6):
        to_nobody = resolve(
            address(SOURCE, "host1"), entry(DESTINATION | NODELAY, kind, b"\1" * 64)
        )
        from_nobody = resolve(entry(SOURCE, kind, b"\1" * 64), address(DESTINATION, "host2"))
        assert (await client.ask(to_nobody)).status == Status.ENODATA
        assert (await client.ask(from_nobody)).status == Status.ESRCADDR
    await site.check_bystander()


@pytest.mark.parametrize("asked", [HOST2, message(EP_QUERY, data=b"\2")], ids=["hits", "endpoints"])
async def test_a_client_that_does_not_read_is_not_read_from_and_loses_nothing(
    autojump_clock, site, client, asked
):
    first = await client.ask(asked)
    sent = await client.stuff(asked)
    await site.check_bystander()
    await trio.sleep(3600)
    assert await client.stuff(asked) == 0
    assert set(await client.receive(sent // len(asked))) == {first}


async def test_single_hits_that_are_never_read_are_not_lost(autojump_clock, site, client):
    """Each is a write of its own, so the socket fills up on the fast path."""
    await client.ask(HOST2)
    for tid in range(600):
        await client.send(lookup("host2", tid=tid))
        await settle()
    await site.check_bystander()
    assert [reply.tid for reply in await client.receive(600)] == list(range(600))


async def test_requests_that_were_read_are_served_when_the_answers_drain(autojump_clock):
    """The client sends no more, so nothing but the drained buffer can wake the server."""
    async with open_site(limits={"unsent_bytes": 100}) as site:
        client = await site.connect()
        for count in 5, 250:
            replies = await client.ask_all([message(PERF_QUERY, tid=tid) for tid in range(count)])
            assert [reply.tid for reply in replies] == list(range(count))


@pytest.mark.parametrize("sent", [0, 1, 8, 16, len(HOST2) - 1])
async def test_a_local_client_may_pause_for_days(autojump_clock, site, client, sent):
    await client.send(HOST2[:sent])
    await site.check_bystander()
    await trio.sleep(3 * 86400)
    assert (await client.ask(HOST2[sent:])).path.dlid == 12


@pytest.mark.parametrize("count", [1, 100])
async def test_a_client_that_half_closes_still_gets_its_answers(
    autojump_clock, site, client, count
):
    await client.send(lookup("nobody"), HOST2 * count, HOST2[:50])
    client.socket.shutdown(socket.SHUT_WR)
    replies = await client.receive(count + 1)
    assert [reply.status for reply in replies] == [0] * count + [Status.ETIMEDOUT]
    assert await client.is_hung_up_on()


async def test_a_client_that_shuts_its_reading_side_is_let_go(autojump_clock, site, client):
    await client.ask(HOST2)
    client.socket.shutdown(socket.SHUT_RD)
    await client.send(HOST2)
    await settle()
    assert site.client_count == 0


async def test_clients_that_vanish_leave_nothing_and_their_answers_reach_nobody(
    autojump_clock, site, client
):
    await client.ask_all([HOST2] * 10)
    descriptors = baseline_of_descriptors()
    for last_words in b"", HOST2[:9], HOST2, lookup("nobody"), lookup("nobody") * 99, None:
        for lingers in False, True:
            rude = await site.connect()
            await (rude.stuff(HOST2) if last_words is None else rude.send(last_words))
            if lingers:
                await settle()
            rude.close()
            await site.check_bystander()
    await settle()
    assert (site.client_count, open_descriptors()) == (1, descriptors)

    heirs = [await site.connect() for _ in range(3)]  # to the numbers of their descriptors
    await trio.sleep(30)
    for heir in heirs:
        assert (await heir.ask(lookup("host2", tid=5))).tid == 5


async def test_a_bystander_does_not_queue_behind_hundreds_that_pipeline(
    autojump_clock, site, client
):
    await client.ask(HOST2)
    flooders = [await site.connect() for _ in range(300)]
    await settle()
    flood = resolve() * 250
    for flooder in flooders:
        os.write(flooder.socket.fileno(), flood)
    served_first = 0
    while served_first < 2:  # our own request, and then the flood has begun
        served_first = int.from_bytes((await client.ask(message(PERF_QUERY))).body[8:16], "big")
    assert served_first < 100 * 250
    assert len(await flooders[-1].receive(250)) == 250


async def test_a_stopped_daemon_has_closed_all_that_it_opened(autojump_clock):
    descriptors = baseline_of_descriptors()
    async with open_site() as site:
        idle, busy = await site.connect(), await site.connect()
        await busy.send(lookup("nobody") * 10)
        await settle()
        await site.host1.stop()
        assert await idle.is_hung_up_on()
    assert open_descriptors() == descriptors

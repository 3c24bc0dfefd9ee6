"""The daemon's side of the client protocol, on any input."""

import os
import sys
from unittest import mock

import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from ibacm.resolve.requests import AddressRequest, Answer
from ibacm.serve import protocol
from ibacm.serve.hits import LOOP_VARIABLE
from libacm import wire
from libacm.addresses import Address, AddressType
from libacm.path import PATH_RECORD
from libacm.wire import ENTRY, HEADER, Entry, Opcode
from tests import messages
from tests.served_cluster import open_site, settle

fields = st.binary(min_size=64, max_size=64)
tids = st.integers(0, 2**64 - 1)
addresses = st.builds(Address.from_wire, st.sampled_from(AddressType), fields)
flags = st.builds(int.__or__, st.integers(0, 3), st.integers(0, 3).map(lambda high: high << 30))
entries = st.one_of(
    st.builds(messages.entry, flags, st.sampled_from([*range(7), 0x10]), st.binary(max_size=64)),
    st.builds(messages.address, flags, st.sampled_from(["host1", "host2", "192.0.2.2"])),
    st.builds(messages.path, flags, dlid=st.integers(11, 14), slid=st.sampled_from([0, 11, 12])),
)
bodies = st.builds(
    lambda whole, rest: (b"".join(whole) + rest)[:576],
    st.lists(entries, max_size=8),
    st.just(b"") | st.binary(max_size=71),
)
resolves = st.builds(messages.message, st.just(1), bodies, tid=tids, data=st.binary(max_size=3))
requests = resolves | st.builds(
    messages.message,
    st.integers(2, 3) | st.integers(0, 255),
    bodies,
    tid=tids,
    version=st.just(1) | st.integers(0, 255),
    data=st.lists(st.integers(0, 3), max_size=3).map(bytes),
)


@given(st.binary(max_size=5), st.binary(min_size=16, max_size=16))
def test_sliced_headers_equal_the_declared_ones(before, data):
    header = HEADER.decode(data)
    is_resolve = header.opcode & wire.OPCODE_MASK == Opcode.RESOLVE
    assert protocol.is_resolve(data) == (is_resolve and header.version == wire.VERSION)
    orders = [sys.byteorder] if is_resolve else ["big", sys.byteorder]
    readings = [(int.from_bytes(header.length, order), order) for order in orders]
    possible = [reading for reading in readings if 16 <= reading[0] <= 592]
    try:
        found = protocol.framing(before + data[: protocol.FRAMING_SIZE], len(before))
    except protocol.Unframeable:
        assert not possible
    else:
        assert found == possible[0]


@given(resolves, st.booleans())
def test_any_resolve_is_what_its_entries_say_or_is_refused(request, remote):
    found = wire.entries(request)
    sources, destinations = ([each for each in found if each.flags & flag] for flag in (1, 2))
    is_path = bool(found) and found[0].type == wire.PATH_TYPE
    if is_path:
        is_valid = not found[0].flags & wire.QUERY_SA or len(request) == 88
    else:
        has_types = all(1 <= each.type <= 5 for each in sources + destinations)
        is_valid = has_types and len(sources) <= len(destinations) == 1
    try:
        parsed = protocol.parse_resolve(request, remote)
    except protocol.Refused as refusal:
        assert not is_valid
        assert refusal.status in (2, 7, 8, 9, 10)
        return
    assert is_valid
    assert (parsed.remote, isinstance(parsed, AddressRequest)) == (remote, not is_path)
    assert parsed.nodelay == bool((found if is_path else destinations)[0].flags & wire.NODELAY)
    if is_path:
        assert parsed.path == PATH_RECORD.decode(found[0].data)
        assert parsed.query_sa == protocol.is_sa_query(request)
    else:
        named = [Address.from_wire(each.type, each.data) for each in destinations + sources]
        assert [parsed.destination, parsed.source] == [*named, None][:2]


@given(resolves, fields, st.none() | addresses, st.just(0) | st.integers(0, 255))
def test_spliced_replies_equal_the_declared_ones(request, path, source, status):
    reply = protocol.resolve_reply(request, Answer(status, b"" if status else path, source))
    header, found = HEADER.decode(reply), wire.entries(reply)
    length = len(reply).to_bytes(2, sys.byteorder)
    assert header == wire.Header(1, 0x81, status, bytes(3), length, HEADER.decode(request).tid)
    if protocol.is_sa_query(request):
        assert len(reply) == len(request)
        if len(request) == 88 and not status:
            assert found == [Entry(wire.entries(request)[0].flags, wire.PATH_TYPE, path)]
    else:
        expected = [Entry(wire.PATH_REPLY_FLAGS, wire.PATH_TYPE, path)]
        expected += [Entry.of(wire.SOURCE, source)] if source else []
        assert reply[HEADER.size :] == (b"" if status else b"".join(map(ENTRY.encode, expected)))


@settings(deadline=None, max_examples=50)
@given(st.lists(requests, min_size=1, max_size=6), st.integers(1, 1500))
def test_a_daemon_answers_any_stream_alike_however_it_is_cut(stream, piece):
    """Once in pieces, then whole, and then a request at a time, which is the fast path."""

    def outcomes(replies):
        return sorted((reply.tid, reply.opcode) for reply in replies)

    async def converse():
        async with open_site() as site:
            client, data = await site.connect(), b"".join(stream)
            for start in range(0, len(data), piece):
                await client.send(data[start : start + piece])
                await settle()
            replies = await client.receive(len(stream))
            headers = map(HEADER.decode, stream)
            asked = [(int.from_bytes(each.tid, "big"), each.opcode | 0x80) for each in headers]
            assert outcomes(replies) == outcomes(await client.ask_all(stream)) == sorted(asked)
            for request, expected in zip(stream, asked):
                reply = await client.ask(request)
                assert (reply.tid, reply.opcode) == expected
                if protocol.is_resolve(request) and not reply.status:
                    assert await client.ask(request) == reply
            await site.check_bystander()

    for loop in "compiled", "python":
        with mock.patch.dict(os.environ, {LOOP_VARIABLE: loop}):
            trio.run(converse, clock=MockClock(autojump_threshold=0))

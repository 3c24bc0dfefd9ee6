"""Each kind of request, and each way to get one wrong, through real sockets."""

import struct
import sys

import pytest
import trio

from libacm import Gid, PathRecord
from libacm.wire import Status
from tests.messages import (
    DESTINATION,
    EP_QUERY,
    GID,
    LID,
    NAME,
    NODELAY,
    PATH,
    PERF_QUERY,
    QUERY_SA,
    RESOLVE,
    SOURCE,
    address,
    entry,
    lookup,
    message,
    path,
    resolve,
)
from tests.served_cluster import BLUE, line, open_site, settle

GID1, GID2 = Gid("fe80::200:0:0:101"), Gid("fe80::200:0:0:201")
FROM_HOST1, TO_HOST2 = address(SOURCE, "host1"), address(DESTINATION, "host2")
TO_LID2, TO_GID2 = entry(DESTINATION, LID, b"\0\x0c"), entry(DESTINATION, GID, GID2.packed)

WAYS_TO_HOST2 = {
    "name": lookup("host2"),
    "name in capitals": lookup("HOST2", "HOST1"),
    "name with junk after it": resolve(FROM_HOST1, entry(DESTINATION, NAME, b"host2\0junk")),
    "destination first": resolve(TO_HOST2, FROM_HOST1),
    "IPv4": lookup("192.0.2.2", "192.0.2.1"),
    "IPv6": lookup("2001:db8::2", "2001:db8::1"),
    "IPv4 from a name": lookup("192.0.2.2"),
    "LID entry": resolve(FROM_HOST1, TO_LID2),
    "GID entry": resolve(FROM_HOST1, TO_GID2),
    "from a LID": resolve(entry(SOURCE, LID, b"\0\x0b"), TO_HOST2),
    "from a GID": resolve(entry(SOURCE, GID, GID1.packed), TO_GID2),
    "librdmacm's hint": resolve(FROM_HOST1, TO_HOST2, path(dlid=13)),
    "eight entries": resolve(*[entry(0, 99, b"x")] * 6, FROM_HOST1, TO_HOST2),
    "partial last entry": resolve(FROM_HOST1, TO_HOST2, TO_HOST2[:40]),
    "path by DLID": resolve(path(dlid=12)),
    "path by DGID": resolve(path(dgid=GID2)),
    "path by both": resolve(path(dlid=12, dgid=GID2)),
    "path from an SLID": resolve(path(dlid=12, slid=11)),
    "path from an SGID": resolve(path(dgid=GID2, sgid=GID1, reversible=True, num_paths=1)),
    "path with a limited P_Key": resolve(path(dlid=12, pkey=0x7FFF)),
}

REFUSED = {
    "no entries": (resolve(), Status.EDESTTYPE),
    "no destination": (resolve(FROM_HOST1), Status.EDESTTYPE),
    "half a destination": (resolve(FROM_HOST1, TO_HOST2[:40]), Status.EDESTTYPE),
    "two destinations": (resolve(FROM_HOST1, TO_HOST2, TO_HOST2), Status.EDESTADDR),
    "two sources": (resolve(FROM_HOST1, FROM_HOST1, TO_HOST2), Status.ESRCADDR),
    "source type": (resolve(entry(SOURCE, 6, b"host1"), TO_HOST2), Status.ESRCTYPE),
    "destination type": (resolve(FROM_HOST1, entry(DESTINATION, 0, b"x")), Status.EDESTTYPE),
    "path as destination": (resolve(FROM_HOST1, path(DESTINATION, dlid=12)), Status.EDESTTYPE),
    "LID without source": (resolve(TO_LID2), Status.EDESTTYPE),
    "GID without source": (resolve(TO_GID2), Status.EDESTTYPE),
    "empty name": (lookup(""), Status.EDESTADDR),
    "LID 0": (resolve(FROM_HOST1, entry(DESTINATION, LID, b"")), Status.EDESTADDR),
    "foreign source": (lookup("host2", "host3"), Status.ESRCADDR),
    "no IP route": (lookup("198.51.100.1", None), Status.ESRCADDR),
    "path to nowhere": (resolve(path(slid=11)), Status.EDESTADDR),
    "half a path": (resolve(path(dlid=12)[:60]), Status.EINVAL),
    "foreign SLID": (resolve(path(dlid=12, slid=13)), Status.ESRCADDR),
    "foreign SGID": (resolve(path(dlid=12, sgid=GID2)), Status.ESRCADDR),
    "foreign subnet": (resolve(path(dgid="fec0::1")), Status.ESRCADDR),
    "foreign P_Key": (resolve(path(dlid=12, pkey=0x8003)), Status.ESRCADDR),
    "absent LID": (resolve(path(dlid=99)), Status.ENODATA),
    "absent name": (lookup("nobody"), Status.ETIMEDOUT),
    "other partition": (lookup("host3", "host1-blue"), Status.ETIMEDOUT),
}


@pytest.mark.parametrize("way", WAYS_TO_HOST2)
async def test_a_success_is_one_path_entry(autojump_clock, client, way):
    first = await client.ask(WAYS_TO_HOST2[way])
    assert first[:5] == (1, 0x81, 0, bytes(3), (88).to_bytes(2, sys.byteorder))
    assert first.body == entry(0x2B, PATH, bytes(first.path))
    assert (first.path.dlid, first.path.dgid, first.path.pkey) == (12, GID2, 0xFFFF)
    assert (first.path.slid, first.path.sgid) == (11, GID1)
    assert await client.ask(WAYS_TO_HOST2[way]) == first


@pytest.mark.parametrize(
    ("destination", "source"),
    [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1"), ("host2", "host1")],
)
async def test_a_source_that_the_daemon_chose_follows_the_path(
    autojump_clock, client, destination, source
):
    for tid in 1, 2:
        reply = await client.ask(lookup(destination, None, tid=tid))
        assert (reply.tid, reply.path.dlid, reply.body[72:]) == (tid, 12, address(SOURCE, source))


async def test_the_source_or_the_pkey_chooses_the_partition(autojump_clock, client):
    for request in lookup("host2-blue", "host1-blue"), resolve(path(dlid=12, pkey=BLUE)):
        assert (await client.ask(request)).path.pkey == BLUE


@pytest.mark.parametrize("fault", REFUSED)
async def test_a_failure_is_the_header_alone_and_is_counted(autojump_clock, site, client, fault):
    request, status = REFUSED[fault]
    reply = await client.ask(request[:8] + b"\xff" * 8 + request[16:])
    assert reply == (1, 0x81, status, bytes(3), (16).to_bytes(2, sys.byteorder), 2**64 - 1, b"")
    assert site.host1.counters[:3] == ((0, 1, 1) if status == Status.ENODATA else (1, 1, 0))
    assert (await client.ask(lookup("host2"))).path.dlid == 12


@pytest.mark.parametrize("asked", [lookup("host2", flags=NODELAY), resolve(path(NODELAY, dlid=12))])
async def test_nodelay_misses_at_once_and_hits_later(autojump_clock, site, client, asked):
    site.cluster.subnet.delay = lambda: 0.1
    with trio.fail_after(0.05):
        assert (await client.ask(asked)).status == Status.ENODATA
    await trio.sleep(1)
    assert (await client.ask(asked)).path.dlid == 12


async def test_query_sa_only_corrects_the_cache(autojump_clock, site, client):
    request = resolve(path(QUERY_SA | 4, dlid=12, slid=11))
    reply = await client.ask(request)
    assert (reply.body[:8], len(reply.body), reply.path.dgid) == (request[16:24], 72, GID2)
    assert (await client.ask(resolve(path(NODELAY, dlid=12)))).status == Status.ENODATA
    await settle()
    site.cluster.subnet.sa.service_level = lambda query: 5
    assert (await client.ask(request)).path.sl == 5
    assert (await client.ask(resolve(path(dlid=12)))).path.sl == 5


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (path(QUERY_SA, dlid=99, slid=11), Status.ENODATA),
        (path(QUERY_SA, dlid=12, slid=13), Status.ESRCADDR),
        (path(QUERY_SA, dlid=12) + path(), Status.EINVAL),
    ],
    ids=["absent", "foreign source", "two entries"],
)
async def test_a_failed_query_sa_keeps_its_length_and_is_no_error(
    autojump_clock, site, client, body, status
):
    reply = await client.ask(message(RESOLVE, body))
    assert (reply.status, len(reply.body), reply.body[:8]) == (status, len(body), body[:8])
    assert site.host1.counters[:3] == (0, 1, 0)


@pytest.mark.parametrize(("order", "prefix"), [("big", ">"), ("little", "<")])
async def test_counters_come_in_the_order_of_the_request(autojump_clock, client, order, prefix):
    async def counters(body=b"", number=0):
        request = message(PERF_QUERY, body, data=bytes([0, number]), order=order, tid=9)
        reply = await client.ask(request, order)
        assert (reply.opcode, reply.tid) == (0x82, 9)
        if reply.status:
            assert reply.body == b""
            return reply.status
        assert reply.data == bytes([7, number, 0])
        return struct.unpack(prefix + "7Q", reply.body)

    for request in *[lookup("host2")] * 3, resolve(path(dlid=99, pkey=BLUE)), resolve():
        await client.ask(request)
    default, blue = (0, 3, 0, 1, 0, 1, 2), (0, 1, 1, 0, 0, 1, 0)
    assert await counters() == await counters(TO_HOST2) == (1, 5, 1, 1, 0, 2, 2)
    assert await counters(number=1) == await counters(address(SOURCE, "host1-blue")) == blue
    assert await counters(path(SOURCE, slid=11, pkey=BLUE)) == blue
    assert await counters(number=2) == await counters(address(SOURCE, "192.0.2.1")) == default
    for unknown in address(SOURCE, "host2"), entry(SOURCE, 99, b"host1"), path(SOURCE, slid=12):
        assert await counters(unknown) == Status.ESRCADDR
    assert await counters(number=3) == await counters(number=255) == Status.ESRCADDR


def described(pkey, texts):
    header = struct.pack(">QBBxxHH64s", 0x0200_0000_0000_0100, 1, 1, pkey, len(texts), b"ibacmp")
    return header + b"".join(text.encode().ljust(64, b"\0") for text in texts)


@pytest.mark.parametrize("port", [0, 1])
async def test_endpoints_are_numbered_by_pkey_index_in_reverse(autojump_clock, client, port):
    first, second = [await client.ask(message(EP_QUERY, data=bytes([n, port]))) for n in (1, 2)]
    assert first[:4] == (1, 0x83, 0, b"\1\0\0")
    assert first.body == described(BLUE, ["host1-blue"])
    assert second.body == described(0xFFFF, ["host1", "192.0.2.1", "2001:db8::1"])


@pytest.mark.parametrize("data", [b"\0\0", b"\3\0", b"\1\2", b"\xff\xff"])
async def test_an_unknown_endpoint_is_einval(autojump_clock, client, data):
    reply = await client.ask(message(EP_QUERY, data=data))
    assert (reply.opcode, reply.status, reply.body) == (0x83, Status.EINVAL, b"")


@pytest.mark.parametrize("count", [1021, 1022, 1023])
async def test_an_endpoint_lists_all_the_addresses_that_fit_65535_bytes(autojump_clock, count):
    names = ["host1-blue", *(f"alias{number}" for number in range(1, count))]
    async with open_site(lines=[line(name, BLUE) for name in names[1:]]) as site:
        client = await site.connect()
        replies = await client.ask_all([message(EP_QUERY, data=b"\1")] * 20)
        assert {reply.body for reply in replies} == {described(BLUE, names[:1022])}


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
async def test_tcp_serves_all_three_kinds_of_request(mock_clock, ip):
    async with open_site(tcp=ip, limits={"remote_requests": 0}) as site:
        client = await site.connect()
        for request in [*WAYS_TO_HOST2.values(), resolve(path(QUERY_SA, dlid=12))] * 2:
            assert (await client.ask(request)).path.dlid == 12
        totals = await client.ask(message(PERF_QUERY))
        assert struct.unpack(">7Q", totals.body)[1] == 2 * len(WAYS_TO_HOST2) + 2
        endpoint = await client.ask(message(EP_QUERY, data=b"\1"))
        assert endpoint.body == described(BLUE, ["host1-blue"])


async def test_an_internal_error_is_answered_and_the_connection_stays(
    autojump_clock, site, client, monkeypatch
):
    def fail(*arguments):
        raise RuntimeError("a bug")

    with monkeypatch.context() as patch:
        patch.setattr(site.host1.machine, "source_for", fail)
        patch.setattr(PathRecord, "__init__", fail)
        replies = await client.ask_all([lookup("192.0.2.2", None), resolve(entry(0, PATH, b""))])
    assert [reply.status for reply in replies] == [Status.EINVAL] * 2
    assert len(site.host1.log.lines("internal error")) == 2
    site.host1.log.records.clear()
    assert (await client.ask(lookup("host2"))).path.dlid == 12

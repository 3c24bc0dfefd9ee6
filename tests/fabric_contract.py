"""What every back end must do, as test classes that each back end's own tests inherit.

They need a fixture `host`: host1 of a subnet like the lab's, with a subnet manager, and with the
partitions 0xffff and 0x8002. It has a `fabric`, and `async set_cable(plugged)`. `SaContract` also
needs a fixture `transport`, "verbs" or "umad". Only `ChannelContract` and the transport "verbs"
need queue pairs.
"""

import struct
from contextlib import closing

import attrs
import pytest
import trio
import trio.testing

from ibacm.fabric.interface import MULTICAST_QPN, FabricError, Target
from ibacm.sa.tables import TableError, fetch_nodes, fetch_paths
from libacm.addresses import Gid
from libacm.path import PathRecord

LID, GID = 11, Gid("fe80::200:0:0:101")
MGID = Gid("ff15:4001:ffff:3:400::")
PATIENCE = 30  # seconds; only a failing test waits this long
GET, SET, REPORT, RESPONSE = 0x01, 0x02, 0x06, 0x80
INFORM_INFO, PATH_RECORD, MEMBER_RECORD = 0x03, 0x35, 0x38


def mad(number):
    """A payload of the size that our protocols use."""
    return number.to_bytes(4, "big") * 64


def sa_mad(method, attribute, tid, mask, record):
    return struct.pack(">4B4xQH30xQ200s", 1, 3, 2, method, tid, attribute, mask, record)


def path_query(tid, dlid=12):
    return sa_mad(GET, PATH_RECORD, tid, 0b110000, bytes(PathRecord(dlid=dlid, slid=LID)))


def low_tid(payload):
    return int.from_bytes(payload[12:16], "big")


def to(channel, **fields):
    return Target(LID, channel.qpn, **fields)


async def receive(channel):
    with trio.fail_after(PATIENCE):
        return await channel.receive()


async def ask_sa(device, channel, request):
    await channel.send(Target(device.read_port(1).sm_lid, 1), request)
    reply = (await receive(channel)).payload
    assert (reply[3] & RESPONSE, reply[4:6], low_tid(reply)) == (
        RESPONSE,
        b"\0\0",
        low_tid(request),
    )
    return reply[56:]


async def join(device, channel):
    """Join the daemons' default group, creating it if need be, and return its LID."""
    record = struct.pack(
        ">16s16sI2xBBHB1x4xB", MGID.packed, GID.packed, 0x80010000, 0x84, 0, 0xFFFF, 0x83, 0x51
    )
    group = await ask_sa(device, channel, sa_mad(SET, MEMBER_RECORD, 1, 0x1B3F7, record))
    return int.from_bytes(group[36:38], "big")


class Contract:
    @pytest.fixture
    async def device(self, host):
        (info,) = host.fabric.devices()
        with closing(host.fabric.open(info)) as device:
            yield device

    @pytest.fixture
    async def pair(self, device):
        return device.open_channel(1, 0, 256), device.open_channel(1, 0, 256)


class DeviceContract(Contract):
    async def test_devices_are_listed_the_same_each_time(self, host):
        (info,) = host.fabric.devices()
        assert info.name == "ibsim0"
        assert set(host.fabric.devices()) == {info}

    async def test_the_port_reads_as_the_subnet_manager_set_it(self, device):
        port = device.read_port(1)
        assert (device.guid, device.port_count) == (0x0200000000000100, 1)
        assert (port.active, port.lid, port.lmc, port.sm_lid, port.sm_sl) == (True, LID, 0, 1, 0)
        assert (port.gids, port.mtu, port.rate, port.grh_required) == ((GID,), 4, 3, False)
        assert port.pkeys[:2] == (0xFFFF, 0x8002)
        assert not any(port.pkeys[2:])

    async def test_an_event_follows_each_change_of_the_cable(self, host, device):
        for plugged in False, True:
            await host.set_cable(plugged)
            with trio.fail_after(PATIENCE):
                assert await device.wait_event() == {1}
                while device.read_port(1).active != plugged:
                    await device.wait_event()

    async def test_a_cancelled_wait_loses_no_event(self, host, device):
        await host.set_cable(False)
        try:
            with trio.CancelScope() as scope:
                scope.cancel()
                await device.wait_event()
            assert scope.cancelled_caught
            with trio.fail_after(PATIENCE):
                assert await device.wait_event() == {1}
        finally:
            await host.set_cable(True)

    async def test_closing_takes_the_mad_channels_along_and_can_be_repeated(self, device):
        channel = device.open_mad_channel(1, 0, 1)
        device.close()
        device.close()
        with pytest.raises(FabricError):
            await channel.send(Target(1, 1), path_query(1))


class ChannelContract(Contract):
    async def test_closing_takes_the_channels_along_and_can_be_repeated(self, device, pair):
        pair[0].attach(MGID, 0xC001)
        device.close()
        device.close()
        for channel in pair:
            channel.close()
        with pytest.raises(FabricError):
            await pair[0].send(to(pair[1]), mad(1))

    @pytest.mark.parametrize("gid", [None, GID])
    async def test_a_datagram_tells_its_sender(self, pair, gid):
        a, b = pair
        await a.send(to(b, gid=gid), mad(1))
        datagram = await receive(b)
        assert (datagram.payload, datagram.lid, datagram.qpn) == (mad(1), LID, a.qpn)
        assert (datagram.gid, datagram.path_bits) == (gid, 0)

    @pytest.mark.parametrize("size", [1, 255, 257, 2048])
    async def test_any_size_arrives_and_the_queue_goes_on(self, pair, size):
        a, b = pair
        payload = (bytes(range(256)) * 8)[:size]
        await a.send(to(b), payload)
        await a.send(to(b), mad(2))
        arrived = (await receive(b)).payload
        assert (len(arrived), arrived[:256]) == (size, payload[:256])
        assert (await receive(b)).payload == mad(2)

    @pytest.mark.parametrize("size", [2049, 5000])
    async def test_a_failed_send_costs_only_its_datagram(self, pair, size):
        a, b = pair
        qpn = a.qpn
        await b.send(to(a), mad(0))

        async def too_long():
            with pytest.raises(FabricError):
                await a.send(to(b), bytes(size))

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(too_long)
                nursery.start_soon(a.send, to(b), mad(number))
        assert {(await receive(b)).payload for _ in range(20)} == set(map(mad, range(20)))
        assert ((await receive(a)).payload, a.qpn) == (mad(0), qpn)

    async def test_many_tasks_send_while_one_receives(self, pair):
        a, b = pair
        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(a.send, to(b), mad(number))
            arrived = [(await receive(b)).payload for _ in range(200)]
        assert sorted(arrived) == list(map(mad, range(200)))

    async def test_buffers_are_used_again(self, device):
        a, b = device.open_channel(1, 0, 2), device.open_channel(1, 0, 2)
        for number in range(50):
            await a.send(to(b), mad(number))
            assert (await receive(b)).payload == mad(number)

    async def test_a_depth_beyond_the_device_is_cut_down(self, device, pair):
        deep = device.open_channel(1, 0, 10**9)
        await pair[0].send(to(deep), mad(1))
        assert (await receive(deep)).payload == mad(1)

    @pytest.mark.parametrize("steps", range(4))
    async def test_cancelled_sends_lose_no_slot(self, pair, steps):
        a, b = pair
        for _ in range(40):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(a.send, Target(LID, 0xABCDE), mad(0))
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        with trio.fail_after(PATIENCE):
            await a.send(to(b), mad(1))
        assert (await receive(b)).payload == mad(1)

    async def test_cancelled_receives_lose_no_datagram(self, pair):
        a, b = pair
        arrived = []

        async def take():
            arrived.append((await b.receive()).payload)

        for number in range(40):
            await a.send(to(b), mad(number))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(take)
                for _ in range(number % 5):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        with trio.fail_after(PATIENCE):
            while len(arrived) < 40:
                await take()
        assert arrived == list(map(mad, range(40)))

    async def test_a_flood_lets_other_tasks_run(self, pair):
        a, b = pair
        for number in range(200):
            await a.send(to(b), mad(number))
        await a.send(to(a), mad(0))
        await receive(a)  # so the flood has all arrived
        taken = []

        async def take_all():
            for _ in range(200):
                taken.append(await b.receive())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(take_all)
            while not taken:
                await trio.lowlevel.checkpoint()
            assert len(taken) < 100

    async def test_an_idle_receiver_sleeps(self, pair):
        a, b = pair
        await a.send(to(b), mad(1))
        await receive(b)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(b.receive)
            with trio.fail_after(PATIENCE):
                await trio.testing.wait_all_tasks_blocked(0.1)
            nursery.cancel_scope.cancel()

    async def test_partitions_do_not_hear_each_other(self, device, pair):
        a, b = pair
        await device.open_channel(1, 1, 4).send(to(b), mad(1))
        await a.send(to(b), mad(2))
        assert (await receive(b)).payload == mad(2)

    async def test_a_group_is_heard_while_attached_and_by_its_sender(self, device, pair):
        a, b = pair
        mlid = await join(device, a)
        group = Target(mlid, MULTICAST_QPN, gid=MGID)
        for channel in pair:
            channel.attach(MGID, mlid)
        await a.send(group, mad(1))
        for channel in pair:
            datagram = await receive(channel)
            assert (datagram.payload, datagram.gid, datagram.qpn) == (mad(1), GID, a.qpn)
        b.detach(MGID, mlid)
        await a.send(group, mad(2))
        assert (await receive(a)).payload == mad(2)
        await a.send(to(b), mad(3))
        assert (await receive(b)).payload == mad(3)


class TableContract(Contract):
    async def test_a_table_has_the_record_of_each_single_query(self, device):
        table = await fetch_paths(device, 1, device.read_port(1), 0xFFFF, PATIENCE)
        rows = {table[at : at + 64] for at in range(0, len(table), 64)}
        assert {11, 12} <= {PathRecord.from_bytes(row).dlid for row in rows}
        sa = device.open_mad_channel(1, 0, PATIENCE)
        for tid, row in enumerate(rows):
            query = PathRecord(dgid=row[8:24], sgid=GID, reversible=True, pkey=0xFFFF)
            reply = await ask_sa(device, sa, sa_mad(GET, PATH_RECORD, tid, 0x280C, bytes(query)))
            assert reply[:64] == row

    async def test_the_adapters_are_listed_with_their_descriptions(self, device):
        nodes = await fetch_nodes(device, 1, device.read_port(1), PATIENCE)
        (node,) = [node for node in nodes if node.lid == 12]
        assert (node.node_guid, node.port_guid) == (0x0200000000000200, 0x0200000000000201)
        assert (node.port, node.port_count, node.description[:5]) == (1, 1, b"host2")

    async def test_the_table_of_an_unknown_port_is_an_error(self, device):
        state = attrs.evolve(device.read_port(1), gids=(Gid("fe80::99"),))
        with pytest.raises(TableError, match="is empty"):
            await fetch_paths(device, 1, state, 0xFFFF, PATIENCE)

    async def test_silence_is_an_error(self, device):
        state = attrs.evolve(device.read_port(1), sm_lid=99)
        with pytest.raises(TableError, match=r"no reply in 0\.05 s"):
            await fetch_paths(device, 1, state, 0xFFFF, 0.05)


class SaContract(Contract):
    @pytest.fixture
    async def open_sa(self, device, transport):
        def open_sa(timeout=PATIENCE):
            if transport == "umad":
                return device.open_mad_channel(1, 0, timeout)
            return device.open_channel(1, 0, 256)

        return open_sa

    async def test_a_path_query_is_answered_from_qp_1(self, open_sa):
        sa = open_sa()
        await sa.send(Target(1, 1), path_query(7))
        reply = await receive(sa)
        assert (reply.lid, reply.qpn, len(reply.payload), low_tid(reply.payload)) == (1, 1, 256, 7)
        assert PathRecord.from_bytes(reply.payload[56:120]).dgid == "fe80::200:0:0:201"

    async def test_a_join_is_answered(self, device, open_sa):
        assert await join(device, open_sa()) >= 0xC000

    async def test_queries_overlap(self, open_sa):
        sa = open_sa()
        async with trio.open_nursery() as nursery:
            for tid in range(40):
                nursery.start_soon(sa.send, Target(1, 1), path_query(tid))
        assert sorted([low_tid((await receive(sa)).payload) for _ in range(40)]) == list(range(40))

    async def test_an_unanswered_query_delivers_nothing(self, open_sa):
        sa = open_sa(timeout=0.05)
        await sa.send(Target(99, 1), path_query(1))
        with trio.move_on_after(0.5) as silence:
            await sa.receive()
        assert silence.cancelled_caught

"""Tables through the kernel's own RMPP, from a made-up SA on a Soft-RoCE port's umad device."""

import errno
import fcntl
import os
import struct
from contextlib import closing
from pathlib import Path

import attrs
import pytest
import trio

from ibacm.fabric.interface import Target
from ibacm.fabric.sysfs import Sysfs
from ibacm.fabric.umad import ENVELOPE, MadChannel
from ibacm.mad.sa import SA_MAD, parse_sa_mad
from ibacm.mad.tables import path_table_query, read_paths, table_reply
from libacm.addresses import Gid
from libacm.path import PathRecord
from tests.guest.inside.system import PATIENCE, shell

REGISTER_AGENT2, GET_TABLE = 0xC0281B04, 0x12


class MadeUpSa:
    def __init__(self):
        shell("modprobe ib_umad")
        self.node = Sysfs().umad_node("rxe0", 1)
        self.gid = Gid(Path("/sys/class/infiniband/rxe0/ports/1/gids/0").read_text().strip())
        self._fd = os.open(self.node, os.O_RDWR)
        registration = struct.pack("=IIBB6xQ12xB3x", 0, 1, 3, 2, 1 << GET_TABLE, 1)
        fcntl.ioctl(self._fd, REGISTER_AGENT2, bytearray(registration))

    def close(self):
        os.close(self._fd)

    def records(self, count):
        first = bytes(PathRecord(sgid=self.gid, pkey=0xFFFF))
        lids = (lid.to_bytes(2, "big") for lid in range(1, count + 1))
        return [first[:22] + lid + first[24:40] + lid + first[42:] for lid in lids]

    async def answer(self, channel, records, delay=0):
        """Have the channel ask, and reply. The kernel cuts the reply into segments."""
        query = SA_MAD.encode(path_table_query(self.gid, 0xFFFF))
        await channel.send(Target(0, 1, gid=self.gid, hop_limit=1), query)
        await trio.lowlevel.wait_readable(self._fd)
        request = os.read(self._fd, 4096)
        await trio.sleep(delay)
        envelope = attrs.evolve(ENVELOPE.decode(request), qkey=0x80010000, timeout_ms=5000)
        reply = table_reply(parse_sa_mad(request[ENVELOPE.size :]), records)
        os.write(self._fd, ENVELOPE.encode(envelope) + reply)
        return reply


@pytest.fixture
def sa():
    with closing(MadeUpSa()) as sa:
        yield sa


@pytest.mark.parametrize("count", [1, 3, 4, 25, 48_000])
async def test_a_table_of_any_number_of_segments_arrives_whole(sa, count):
    records = sa.records(count)
    with closing(MadChannel(sa.node, 0, PATIENCE, rmpp=True)) as channel, trio.fail_after(PATIENCE):
        sent = await sa.answer(channel, records)
        reply = (await channel.receive()).payload
    assert read_paths(reply, sa.gid, 0xFFFF) == b"".join(records)
    assert reply[32:36] == sent[32:36], "the kernel counts RMPP's payload length as we do"


async def test_a_short_read_fails_with_enospc_and_loses_nothing(sa):
    records = sa.records(1000)
    with closing(MadChannel(sa.node, 0, PATIENCE, rmpp=True)) as channel, trio.fail_after(PATIENCE):
        await sa.answer(channel, records)
        await trio.lowlevel.wait_readable(channel._fd)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            os.read(channel._fd, 4096)
        assert read_paths((await channel.receive()).payload, sa.gid, 0xFFFF) == b"".join(records)


async def test_a_first_segment_alone_is_refused(sa):
    with closing(MadChannel(sa.node, 0, PATIENCE)) as channel, trio.fail_after(PATIENCE):
        await sa.answer(channel, sa.records(1000))
        reply = (await channel.receive()).payload
    with pytest.raises(ValueError, match="cut short after 200 bytes"):
        read_paths(reply, sa.gid, 0xFFFF)


async def test_the_kernel_drops_a_reply_that_comes_after_the_time_out(sa):
    with closing(MadChannel(sa.node, 0, 0.05, rmpp=True)) as channel:
        await sa.answer(channel, sa.records(10), delay=1)
        with trio.move_on_after(0.5) as silence:
            await channel.receive()
    assert silence.cancelled_caught

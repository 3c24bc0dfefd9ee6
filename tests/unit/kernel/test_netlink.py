import errno
import socket

import pytest
import trio
import trio.testing

from ibacm.kernel import netlink
from ibacm.kernel.changes import Changes
from ibacm.kernel.netlink import Message
from tests.kernel_captures import PlayedSocket

BETWEEN_PROCESSES = 2  # NETLINK_USERSOCK, on which anyone may send


async def test_only_the_kernel_is_heard():
    heard, changes = [], Changes()
    ours = netlink.open_socket(BETWEEN_PROCESSES)
    changes.add(ours, heard.append)
    with netlink.open_socket(BETWEEN_PROCESSES) as other:
        other.sendto(bytes(Message(16)), ours.getsockname())
    assert ours.recv(64, socket.MSG_PEEK)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(changes.wait)
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert nursery.child_tasks
        nursery.cancel_scope.cancel()
    assert netlink.pending(ours) == netlink.Batch([], overrun=False)
    assert not heard
    changes.close()


def test_an_overrun_is_told_and_reading_goes_on():
    played = PlayedSocket()
    played.waiting += [OSError(errno.ENOBUFS, "full"), b"next"]
    assert netlink.pending(played) == netlink.Batch([b"next"], overrun=True)


def test_a_flood_is_read_in_parts():
    played = PlayedSocket()
    played.waiting += [b"x"] * 1000
    assert 0 < len(netlink.pending(played).datagrams) < 100


def test_an_interrupted_dump_starts_again():
    def reply(sequence, flags, body):
        return bytes(Message(20, flags, sequence, body)) + bytes(Message(netlink.DONE, 0, sequence))

    played = PlayedSocket()
    played.replies[22, b""] = []
    played.waiting += [reply(1, netlink.DUMP_INTERRUPTED, b"torn"), reply(9, 0, b"else")]
    played.waiting += [reply(2, 0, b"good")]
    assert netlink.Requester(played).dump(22) == [b"good"]


@pytest.mark.parametrize("data", [b"\1", b"\0\0\0\0", b"\x09\0\1\0abcd"])
def test_an_attribute_that_is_cut_short_is_an_error(data):
    with pytest.raises(ValueError):
        netlink.attributes(data)

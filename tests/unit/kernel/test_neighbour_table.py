"""The copy of the neighbour table, over played events. The guest tests the real table."""

import errno
import logging
import socket

import attrs
import pytest

from ibacm.kernel import netlink, rtnetlink
from ibacm.kernel.ipoib import Interface
from ibacm.kernel.neighbour_table import NeighbourTable
from ibacm.kernel.netlink import Message
from ibacm.kernel.rtnetlink import Neighbour, NeighbourState
from libacm.addresses import Address, Gid
from tests.kernel_captures import PlayedSocket

OLD, NEW = Gid("fe80::2"), Gid("fe80::3")
IP, OTHER_IP = Address.of("192.0.2.2"), Address.of("2001:db8::3")
BOND = Interface(7, Gid("fe80::1"), 0xFFFF)
CHANGED, DELETED = 28, 29
BETWEEN_PROCESSES = 2  # NETLINK_USERSOCK, on which anyone may send


def event(kind, gid, state=NeighbourState.STALE, index=BOND.index):
    body = rtnetlink._neighbour_request(index, IP, state)
    return bytes(Message(kind, body=body + netlink.attribute(2, bytes(4) + gid.packed)))


class Kernel:
    def __init__(self):
        self.events = PlayedSocket()
        self.events.setsockopt = lambda *_: None
        self.gids = {IP: OLD, OTHER_IP: NEW}

    def neighbours(self):
        if self.gids is None:
            raise OSError(errno.ENOMEM, "no memory")
        state = NeighbourState.REACHABLE
        return [Neighbour(7, ip, state, 0, bytes(4) + gid.packed) for ip, gid in self.gids.items()]


@pytest.fixture
def kernel():
    return Kernel()


@pytest.fixture
def table(kernel):
    table = NeighbourTable(kernel, kernel.events, logging.getLogger("ibacm"))
    table.follow([BOND])
    assert table.take_changes() == {IP, OTHER_IP}
    return table


@pytest.mark.parametrize(
    ("news", "gid"),
    [
        (event(CHANGED, OLD), OLD),
        (event(CHANGED, OLD, NeighbourState.PROBE), OLD),
        (event(CHANGED, NEW, index=8), OLD),
        (event(CHANGED, NEW), NEW),
        (event(CHANGED, OLD, NeighbourState.FAILED), None),
        (event(DELETED, OLD), None),
    ],
    ids=["stale", "probed", "other interface", "moved", "failed", "deleted"],
)
def test_only_another_gid_or_none_is_a_change(kernel, table, news, gid):
    kernel.events.waiting += [event(CHANGED, OLD)] * 200 + [news]
    assert table.take_changes() == (set() if gid == OLD else {IP})
    assert table.entries[BOND].get(IP) == gid


def test_after_an_overrun_the_table_is_read_again(kernel, table):
    kernel.gids[IP] = NEW
    kernel.events.waiting += [OSError(errno.ENOBUFS, "full"), event(CHANGED, OLD)]
    assert table.take_changes() == {IP}
    assert table.entries[BOND][IP] == NEW


def test_entries_that_cannot_be_read_count_as_gone_until_they_can(kernel, table):
    gids, kernel.gids = kernel.gids, None
    kernel.events.waiting += [OSError(errno.ENOBUFS, "full")]
    assert (table.take_changes(), table.entries) == ({IP, OTHER_IP}, {BOND: {}})
    kernel.gids = gids
    assert (table.take_changes(), table.entries) == ({IP, OTHER_IP}, {BOND: gids})


def test_a_bond_takes_its_entries_to_the_other_port(kernel, table):
    moved = attrs.evolve(BOND, gid=Gid("fe80::9"))
    table.follow([moved])
    assert (table.take_changes(), table.entries) == ({IP, OTHER_IP}, {moved: kernel.gids})


def test_the_kernel_drops_the_events_of_other_interfaces():
    with (
        netlink.open_socket(BETWEEN_PROCESSES) as ours,
        netlink.open_socket(BETWEEN_PROCESSES) as other,
    ):
        netlink.pass_only(ours, rtnetlink.NEIGHBOUR_INDEX_AT, [7, 300])
        for index in 1, 7, 8, 300, socket.htonl(7):
            other.sendto(event(CHANGED, OLD, index=index), ours.getsockname())
        assert [ours.recv(999), ours.recv(999)] == [event(CHANGED, OLD, index=n) for n in (7, 300)]
        with pytest.raises(BlockingIOError):
            ours.recv(999)

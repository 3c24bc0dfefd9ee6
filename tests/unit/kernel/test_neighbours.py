"""The limits on neighbour lookups, on virtual time. The guest tests the real table."""

import errno

import pytest
import trio
import trio.testing

from ibacm.kernel import ipoib, neighbours, netlink, rtnetlink
from ibacm.kernel.rtnetlink import Neighbour, NeighbourState
from libacm.addresses import Address, Gid

GID = Gid("fe80::2")
HARDWARE = bytes(4) + GID.packed
IP = Address.of("192.0.2.2")


class SilentLink:
    def __init__(self):
        self.entries = {}

    def neighbour(self, index, ip):
        return self.entries.get(ip)

    def solicit(self, index, ip):
        self.entries[ip] = Neighbour(index, ip, NeighbourState.INCOMPLETE, 0, HARDWARE)


@pytest.fixture
def link():
    return SilentLink()


@pytest.fixture
def finder(link, monkeypatch):
    monkeypatch.setattr(netlink, "set_membership", lambda *_: None)
    with netlink.open_socket(netlink.ROUTE) as events:
        yield neighbours.Neighbours(link, events)


async def test_an_entry_that_stays_incomplete_is_given_up(finder, autojump_clock):
    assert await finder.find(1, IP) is None
    assert trio.current_time() == neighbours.GIVE_UP


async def test_absent_hosts_fill_neither_the_kernels_table_nor_a_known_hosts_way(
    finder, link, mock_clock
):
    async with trio.open_nursery() as nursery:
        for n in range(1100):
            nursery.start_soon(finder.find, 1, Address.of(f"2001:db8::{n}"))
        await trio.testing.wait_all_tasks_blocked()
        assert len(link.entries) == neighbours.MAX_SOLICITING
        link.entries[IP] = Neighbour(1, IP, NeighbourState.REACHABLE, 0, HARDWARE)
        assert await finder.find(1, IP) == GID
        nursery.cancel_scope.cancel()


async def test_after_an_overrun_every_lookup_reads_its_entry_again(
    finder, link, monkeypatch, autojump_clock
):
    async def readable(_):
        link.entries[IP] = Neighbour(1, IP, NeighbourState.REACHABLE, 0, HARDWARE)
        await trio.sleep(1)

    monkeypatch.setattr(trio.lowlevel, "wait_readable", readable)
    monkeypatch.setattr(netlink, "pending", lambda _: netlink.Batch([], overrun=True))
    assert await finder.find(1, IP) == GID


def test_an_old_kernel_is_asked_for_its_whole_table():
    class OldKernel:
        def ask(self, *_):
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")

        def dump(self, *_):
            return [rtnetlink._neighbour_request(index, IP, state=index) for index in (1, 2, 4)]

    assert rtnetlink.Tables(OldKernel()).neighbour(2, IP).state == 2
    assert rtnetlink.Tables(OldKernel()).neighbour(3, IP) is None


@pytest.mark.parametrize("address", [b"", b"\2" * 6, bytes(20), bytes(4) + b"\xff\x12" + bytes(14)])
def test_only_a_ports_hardware_address_has_a_gid(address):
    assert ipoib.gid_in(address) is None

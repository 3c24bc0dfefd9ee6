"""A request that came after an event is not answered from before it.

A daemon that was paused finds both ready, and trio may run the server first. Here the task that
waits for the event is never woken, so only the server can take it.
"""

import os

import pytest
import trio

from ibacm.base.host import InterfaceAddress
from ibacm.fabric.interface import Datagram
from ibacm.mad.acm import PeerRequest
from libacm.addresses import Address
from libacm.wire import Status
from tests.messages import lookup, path, resolve
from tests.served_cluster import open_site, settle

VIP = "192.0.2.50"


@pytest.fixture
async def site(autojump_clock):
    async with open_site(serve_stale=False) as site:
        yield site


@pytest.fixture(params=[1, 2], ids=["alone", "pipelined"])
def ask_after(request, site, client, monkeypatch):
    """Make the request a hit. Then raise the event unseen by its own task, and ask again."""

    async def ask_after(event, asked):
        for _ in range(3):
            await client.ask(asked)
        await settle()
        with monkeypatch.context() as paused:
            paused.setattr(trio.lowlevel.ParkingLot, "unpark_all", lambda _: None)
            paused.setattr(trio.Event, "set", lambda _: None)
            event()
        os.write(client.socket.fileno(), asked * request.param)
        return (await client.receive(request.param))[0]

    return ask_after


async def test_after_a_port_event(autojump_clock, site, ask_after):
    def event():
        site.host2.change(lid=300)
        site.host1.change()

    assert (await ask_after(event, resolve(path(dgid=site.host2.gid)))).path.dlid == 300


async def test_after_the_adapter_has_failed(autojump_clock, site, ask_after):
    (device,) = site.host1.port.adapter.open_devices
    assert (await ask_after(device.fail, lookup("host2"))).status == Status.ESRCADDR
    await trio.sleep(1)
    assert (await site.host1.path("host2")).dlid == site.host2.lid


async def test_after_a_neighbour_has_moved(autojump_clock, site, ask_after):
    machine, ip = site.host1.machine, Address.of(VIP)
    machine.set_neighbour(ip, site.host2.gid)
    reply = await ask_after(lambda: machine.set_neighbour(ip, site.host3.gid), lookup(VIP, None))
    assert reply.path.dgid == site.host3.gid


async def test_after_our_address_has_gone(autojump_clock, site, ask_after):
    machine = site.host1.machine
    machine.interfaces.append(InterfaceAddress(Address.of(VIP), site.host1.gid, 0xFFFF))
    machine.note_network_change()

    def event():
        machine.interfaces.pop()
        machine.note_network_change()

    assert (await ask_after(event, lookup("192.0.2.2", VIP))).status == Status.ESRCADDR


async def test_after_a_peer_has_announced_the_name(autojump_clock, site, ask_after):
    qp = site.host1.endpoints[-1].info.sender.channel
    sender = site.host3.endpoints[0].info.sender.channel
    groups = list(site.host3.endpoints[0].groups.joined)
    name = Address.of("host2")
    payload = PeerRequest(1, groups, name, name).encode()
    announcement = Datagram(payload, site.host3.lid, sender.qpn, site.host3.gid)
    reply = await ask_after(lambda: qp.deliver(announcement), lookup("host2"))
    assert reply.path.dgid == site.host3.gid

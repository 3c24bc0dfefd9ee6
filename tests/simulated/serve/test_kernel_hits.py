"""The server reads the kernel's socket, and answers its hits. The guest has the real kernel."""

import socket
import struct
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

from ibacm.base.usage import IPOIB, Identity, Kind
from ibacm.cache.routes import split_path
from ibacm.kernel import ls_messages, netlink
from ibacm.serve import local_service
from ibacm.simulate.machine import DEVICE
from libacm import PathRecord
from tests.messages import lookup
from tests.served_cluster import open_site, settle

NVME = 0x0106_0000 | 4420
SERVICE_ID, DGID, SGID, TRAFFIC_CLASS, PKEY, QOS_CLASS = range(0x2003, 0x2009)
REVERSIBLE, ONE_WAY = 0, 1
CALLERS = {
    "IPoIB": (ONE_WAY, {TRAFFIC_CLASS: b"\0"}),
    "IPoIB with a class": (ONE_WAY, {TRAFFIC_CLASS: b"\x20"}),
    "NVMe-oF": (REVERSIBLE, {SERVICE_ID: struct.pack("=Q", NVME), QOS_CLASS: bytes(2)}),
    "NVMe-oF with a class": (REVERSIBLE, {SERVICE_ID: struct.pack("=Q", NVME), QOS_CLASS: b"\1\1"}),
}


class KernelsEnd(socket.socket):
    """The daemon's end of a pair, which the Python loop takes for a netlink socket."""

    def recvfrom(self, size):
        return self.recv(size), (0, 0)

    def sendto(self, data, _):
        return self.send(data)


class Kernel:
    def __init__(self, site, sock):
        self.site, self.socket, self.sequence = site, sock, 0

    def send(self, caller, node):
        use, values = CALLERS[caller]
        values = {DGID: node.gid.packed, SGID: self.site.host1.gid.packed, **values}
        # The kernel leaves whatever was in memory in the padding.
        body = struct.pack("64sBBH", DEVICE.encode(), 1, use, self.sequence)
        body += b"".join(map(netlink.attribute, [*values, PKEY], [*values.values(), b"\xff\xff"]))
        self.sequence += 1
        self.socket.send(bytes(netlink.Message(ls_messages.RESOLVE, 1, self.sequence, body)))

    async def ask(self, caller, node):
        """The reply's body, or None if it sends the kernel to the SA."""
        self.send(caller, node)
        await trio.lowlevel.wait_readable(self.socket)
        (reply,) = netlink.messages(self.socket.recv(4096))
        assert (reply.type, reply.sequence) == (ls_messages.RESOLVE, self.sequence)
        return None if reply.flags & ls_messages.FAILED else reply.body


@asynccontextmanager
async def open_kernel(monkeypatch):
    monkeypatch.setattr(local_service, "_join", lambda *_: True)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # which ignores an address
    with KernelsEnd(fileno=ours.detach()) as served, theirs:
        async with open_site() as site:
            daemon = site.host1.daemon
            arguments = served, daemon.kernel_resolver, daemon.context, daemon.server
            site.cluster.nursery.start_soon(local_service.serve_kernel, *arguments)
            yield Kernel(site, theirs)


@pytest.fixture
async def kernel(autojump_clock, monkeypatch):
    async with open_kernel(monkeypatch) as kernel:
        yield kernel


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize("caller", CALLERS)
async def test_a_hit_is_the_slow_paths_reply(autojump_clock, kernel, monkeypatch, caller):
    site, daemon = kernel.site, kernel.site.host1.daemon
    slow = await kernel.ask(caller, site.host3)
    assert PathRecord.from_bytes(slow[-64:]).dlid == 13
    daemon.server.hits.forget_shapes()
    await kernel.ask(caller, site.host2)
    forbid(monkeypatch, local_service.LocalService, "handle")
    assert await kernel.ask(caller, site.host3) == slow
    assert site.host1.counters == (0, 3, 0, 0, 0, 2, 1)
    identity = IPOIB if "IPoIB" in caller else Identity(Kind.KERNEL, "NVMe-oF")
    tally = dict(daemon.context.usage.rows())[identity]
    assert (tally.requests, tally.cached) == (3, 1)


async def test_hits_are_not_parsed_while_clients_are_busy(autojump_clock, kernel, monkeypatch):
    site = kernel.site
    client, slow = await site.connect(), await kernel.ask("IPoIB", site.host2)
    await client.ask(lookup("host2"))
    forbid(monkeypatch, ls_messages, "parse_request")
    with socket.fromfd(client.socket.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as at_once:
        at_once.send(lookup("host2"))
    assert await kernel.ask("IPoIB", site.host2) == slow
    assert (await client.receive())[0].path.dlid == 12


async def test_a_path_that_is_not_reversible_is_no_hit_for_the_cm(autojump_clock, kernel):
    site = kernel.site
    for node in site.host2, site.host3:
        assert await kernel.ask("NVMe-oF", node)
    routes = site.host1.endpoints[1].cache.routes
    route = routes.by_gid(site.host3.gid.packed)
    one_way = attrs.evolve(PathRecord.from_bytes(route.path), reversible=False)
    routes.put(attrs.evolve(route, template=split_path(bytes(one_way))[2]))
    assert await kernel.ask("NVMe-oF", site.host3) is None
    assert await kernel.ask("IPoIB", site.host3)


async def test_after_an_event_the_kernel_gets_no_hit(autojump_clock, kernel):
    site = kernel.site
    for _ in range(2):
        await kernel.ask("IPoIB", site.host2)
    site.cluster.subnet.sa.service_level = lambda query: 7
    site.cluster.subnet.restart_sm()
    body = await kernel.ask("IPoIB", site.host2)
    assert PathRecord.from_bytes(body[-64:]).sl == 7


async def test_a_request_that_comes_with_the_stop_is_left_for_the_next_process(
    autojump_clock, kernel
):
    for _ in range(2):
        await kernel.ask("IPoIB", kernel.site.host2)
    kernel.send("IPoIB", kernel.site.host2)
    kernel.site.host1.daemon.server.hand_over()
    await settle()
    assert kernel.site.host1.counters.resolve == 2

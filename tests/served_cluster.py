"""host1 serving on real sockets, with host2 and host3 beside it on a simulated subnet."""

import socket
import tempfile
from contextlib import ExitStack, asynccontextmanager

import trio

from ibacm.base.limits import Limits
from ibacm.config.addresses import AddressLine
from ibacm.daemon import Sockets
from ibacm.simulate.machine import DEVICE
from libacm.addresses import Address
from tests.cluster import open_cluster
from tests.messages import lookup, take_replies

BLUE = 0x8002
PATIENCE = 60


def line(text, pkey=None):
    return AddressLine(Address.of(text), text, DEVICE, 1, pkey)


def _family_of(ip):
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


class Connection:
    def __init__(self, sock):
        self.socket = sock
        self._stream = trio.SocketStream(sock)
        self._buffer = bytearray()

    async def send(self, *requests):
        with trio.fail_after(PATIENCE):
            await self._stream.send_all(b"".join(requests))

    async def receive(self, count=1, order=None):
        """Exactly so many replies, and no byte more."""
        replies = []
        with trio.fail_after(PATIENCE):
            while len(replies) < count:
                data = await self._stream.receive_some()
                assert data, "the daemon hung up"
                self._buffer += data
                replies += take_replies(self._buffer, order)
        assert (len(replies), self._buffer) == (count, b"")
        return replies

    async def ask(self, request, order=None):
        await self.send(request)
        (reply,) = await self.receive(order=order)
        return reply

    async def ask_all(self, requests):
        """Pipelined, reading while it sends."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.send, *requests)
            return await self.receive(len(requests))

    async def stuff(self, request, batch=25):
        """Send it over and over until the daemon stops reading. Returns how many bytes went."""
        data, sent = request * batch, 0
        while sent < 10_000_000:
            with trio.move_on_after(0.1) as blocked:
                sent += await self.socket.send(data)
            if blocked.cancelled_caught:
                return sent
            await settle()
        raise AssertionError("the daemon reads on")

    async def is_hung_up_on(self):
        with trio.fail_after(PATIENCE):
            try:
                return await self.socket.recv(1) == b""
            except ConnectionResetError:
                return True

    def close(self):
        self.socket.close()


class Site:
    def __init__(self, cluster, listener, cleanup):
        self.cluster = cluster
        self.host1, self.host2, self.host3 = cluster.nodes
        self.listener = listener
        self._cleanup = cleanup

    @property
    def client_count(self):
        return self.host1.daemon.server.client_count

    async def connect(self, ip=None, name=None):
        family, address = self.listener.family, self.listener.getsockname()
        if ip:
            family, address = _family_of(ip), (ip, address[1])
        sock = self._cleanup.enter_context(trio.socket.socket(family))
        if name:
            await sock.bind(name)
        await sock.connect(address)
        return Connection(sock)

    async def check_bystander(self):
        """A new client gets a live name within a second."""
        with trio.fail_after(1):
            bystander = await self.connect()
            assert (await bystander.ask(lookup("host3"))).path.dlid == self.host3.lid
        bystander.close()


async def settle():
    """On virtual time, a sleep ends only once every task has run out of work."""
    await trio.sleep(0.001)


@asynccontextmanager
async def open_site(*, tcp=None, lines=(), limits=None, **options):
    """host1 and host2 are also in partition BLUE. `limits` is a dict; `tcp`, an IP to listen on.

    With TCP, avoid `autojump_clock`: it may jump while the kernel delivers a segment.
    """
    with ExitStack() as cleanup:
        if tcp:
            listener = socket.create_server(
                (tcp, 0), family=_family_of(tcp), backlog=4096, dualstack_ipv6=tcp == "::"
            )
        else:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            listener = socket.create_server(f"{folder}/s", family=socket.AF_UNIX, backlog=4096)
        cleanup.enter_context(listener)
        async with open_cluster() as cluster:
            host1, host2 = cluster.add((0xFFFF, BLUE)), cluster.add((0xFFFF, BLUE))
            cluster.options["announce"] = False  # so that lookups by name start cold
            await cluster.add().start()
            await host2.start(addresses=(*host2.machine.address_lines, line("host2-blue", BLUE)))
            await host1.start(
                addresses=(*host1.machine.address_lines, line("host1-blue", BLUE), *lines),
                sockets=Sockets([listener]),
                limits=Limits(**limits or {}),
                **options,
            )
            yield Site(cluster, listener, cleanup)

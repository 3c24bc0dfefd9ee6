"""A simulated host's control socket and metrics listener, and ways to use them."""

import functools
import json
import socket
from typing import NamedTuple

import trio
from prometheus_client.parser import text_string_to_metric_families

from ib_acme import cli
from ibacm.admin.protocol import Command, Request, Row, address_of
from ibacm.admin.scrapes import serve_scrapes
from ibacm.admin.server import serve_control
from ibacm.admin.status import ServedDaemon, name_of
from ibacm.daemon import Sockets
from libacm.addresses import Address, Gid


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def samples(text):
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def preloaded(count):
    return {f"node{number}": Gid(f"fe80::1:{number:x}") for number in range(count)}


async def read_all(stream):
    """Until the daemon hangs up."""
    data = bytearray()
    async with stream:
        try:
            async for chunk in stream:
                data += chunk
        except trio.BrokenResourceError:
            pass
    return bytes(data)


class Desk:
    def __init__(self, cluster, folder, cleanup, capsys):
        self.cluster = cluster
        self.service = str(folder / "ibacm-unix.sock")
        self.control = str(folder / "ibacm-control.sock")
        self._cleanup = cleanup
        self._capsys = capsys

    def _listen(self, address, family=socket.AF_UNIX):
        return self._cleanup.enter_context(socket.create_server(address, family=family))

    async def open(self, node=None, *, control=True, **options):
        """Start host1. A reload takes `self.config`."""
        self.node = node = node or self.cluster.add()
        node.change(subnet_timeout=0)
        clients = self._listen(self.service)
        await node.start(sockets=Sockets([clients]), **options)
        daemon = node.daemon
        self.config = daemon.context.config
        scrapes = self._listen(("127.0.0.1", 0), socket.AF_INET)
        self.metrics_port = scrapes.getsockname()[1]
        served = ServedDaemon(
            daemon.resolver,
            daemon.server,
            [name_of(clients)],
            lambda: daemon.reload(self.config),
            [name_of(scrapes)],
        )
        start = self.cluster.nursery.start_soon
        start(serve_scrapes, scrapes, served)
        if control:
            start(serve_control, self._listen(self.control), {"-": served}, node.log)
        return node

    async def connect(self, data=b""):
        stream = await trio.open_unix_socket(self.control)
        self._cleanup.callback(stream.socket.close)
        await stream.send_all(data)
        return stream

    async def replies(self, data):
        return [
            json.loads(line) for line in (await read_all(await self.connect(data))).splitlines()
        ]

    async def ask(self, command, *addresses):
        request = Request(command, tuple(map(Address.of, addresses)))
        return await self.replies(request.encode())

    async def status(self):
        return (await self.ask(Command.STATUS))[0]["result"]

    async def flush(self, *addresses):
        return (await self.ask(Command.FLUSH, *addresses))[0]["result"]["flushed"]

    async def rows(self):
        """By destination, without the host's own."""
        parts = (await self.ask(Command.LIST))[:-1]
        rows = [Row(*row) for part in parts for row in part["entries"]]
        return {str(address_of(row.key)): row for row in rows if row.route_origin != "local"}

    async def states(self):
        return {name: row.state for name, row in (await self.rows()).items()}

    async def dial_metrics(self, data=b""):
        stream = await trio.open_tcp_stream("127.0.0.1", self.metrics_port)
        self._cleanup.callback(stream.socket.close)
        await stream.send_all(data)
        return stream

    async def scrape(self, request=b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"):
        head, _, body = (await read_all(await self.dial_metrics(request))).partition(b"\r\n\r\n")
        return head.decode(), body.decode()

    async def acme(self, *argv):
        main = functools.partial(cli.main, ["-S", self.service, *argv])
        status = await trio.to_thread.run_sync(main)
        return Ran(status, *self._capsys.readouterr())

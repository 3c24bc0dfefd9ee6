"""Whole daemons on a simulated subnet, for tests. Use with `autojump_clock` for virtual time.

async with open_cluster() as cluster:
    host1, host2 = await cluster.start_hosts(2, timeout=300)
    assert (await host1.path("host2")).dlid == 12
"""

import logging
from contextlib import asynccontextmanager
from random import Random

import attrs
import trio

from ibacm.admin.entries import entry_of, keys_of
from ibacm.config.addresses import AddressLine
from ibacm.config.load import Config
from ibacm.config.options import Options
from ibacm.daemon import Daemon, Sockets
from ibacm.fabric.simulated.subnet import Subnet
from ibacm.mad.acm import ACM_CLASS, PeerRequest, parse_peer_message
from ibacm.mad.sa import SA_CLASS, Attribute, parse_sa_mad
from ibacm.resolve.requests import AddressRequest, PathRequest
from ibacm.simulate.machine import SimulatedMachine
from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD, PathRecord


def named(*names, pkey=None, device="ibsim0", port=1):
    """Lines of an address file."""
    return tuple(AddressLine(Address.of(name), name, device, port, pkey) for name in names)


def wall_time():
    """The daemons' Unix time, which is virtual too."""
    return 1e9 + trio.current_time()


class Log(logging.Logger):
    def __init__(self, name):
        super().__init__(name, logging.INFO)
        self.records = []

    def handle(self, record):
        self.records.append(record)

    def lines(self, containing="", level=logging.INFO):
        lines = [record.getMessage() for record in self.records if record.levelno >= level]
        return [line for line in lines if containing in line]


class Pending:
    """A request that has been made."""

    def __init__(self, on_answer=lambda answer: None):
        self._on_answer = on_answer
        self.answers = []
        self.asked_at = trio.current_time()
        self.seconds = None
        self._answered = trio.Event()

    def __call__(self, answer):
        self.answers.append(answer)
        self.seconds = trio.current_time() - self.asked_at
        self._answered.set()
        self._on_answer(answer)

    async def wait(self):
        with trio.fail_after(600):
            await self._answered.wait()
        return self

    def __await__(self):
        return self.wait().__await__()

    @property
    def status(self):
        (answer,) = self.answers
        return answer.status

    @property
    def path(self):
        assert self.status == 0
        return PATH_RECORD.decode(self.answers[0].path)


def packed_hosts(hosts):
    """`Config.hosts` from a mapping of name or IP to `Gid`."""
    return {Address.of(name).key: gid.packed for name, gid in dict(hosts).items()}


class Node:
    """A machine, and the daemon on it if one runs."""

    def __init__(self, cluster, machine):
        self.cluster = cluster
        self.machine = machine
        self.port = machine.port
        self.name = machine.name
        self.log = Log(machine.name)
        self.daemon = None

    @property
    def gid(self):
        return self.port.state.gid

    @property
    def lid(self):
        return self.port.state.lid

    @property
    def counters(self):
        return self.daemon.context.totals.read()

    @property
    def statistics(self):
        return self.daemon.context.statistics

    @property
    def endpoints(self):
        return self.daemon.resolver.endpoints

    async def start(
        self, *, addresses=True, hosts=(), limits=None, sockets=None, snapshot=b"", **options
    ):
        """`addresses` are address lines, None for no file, or True for the machine's own."""
        lines = self.machine.address_lines if addresses is True else addresses
        config = Config(Options(**{**self.cluster.options, **options}), lines, packed_hosts(hosts))
        random = Random(self.cluster.subnet.random.random())
        machine = self.machine
        self.daemon = Daemon(
            config,
            machine.fabric,
            machine,
            self.log,
            self.name,
            limits=limits,
            random=random,
            snapshot=snapshot,
            boot_time=trio.current_time,
            wall_time=wall_time,
        )
        await self.cluster.nursery.start(self._run, sockets or Sockets([]))
        return self

    async def _run(self, sockets, task_status):
        self._stopped = trio.Event()
        with trio.CancelScope() as self._scope:
            await self.daemon.run(sockets, task_status)
        self._stopped.set()

    async def stop(self):
        self._scope.cancel()
        await self._stopped.wait()
        self.daemon = None

    async def reload(self, **changes):
        """Change fields of the configuration. Returns the options that need a restart."""
        if "hosts" in changes:
            changes["hosts"] = packed_hosts(changes["hosts"])
        return await self.daemon.reconfigure(attrs.evolve(self.daemon.context.config, **changes))

    def change(self, **changes):
        """Change the port and raise an event; with no changes, only raise it."""
        self.cluster.subnet.change(self.port, **changes)

    @property
    def rails(self):
        return self.machine.rails

    def change_rail(self, rail, **changes):
        """`active=False` pulls its cable; `rate=2` slows its link to 2.5 Gb/s."""
        self.rails[rail].subnet.change(self.rails[rail], **changes)

    def remove_rail(self, rail):
        self.machine.remove_adapter(self.rails[rail].adapter)

    def restore_rail(self, rail):
        self.machine.restore_adapter(self.rails[rail].adapter)

    def ask(self, destination, source=None, pending=None, **flags):
        """Ask as a client would, for a name, an IP, a LID, a Gid or a PathRecord. Awaitable."""
        if isinstance(destination, Gid):
            destination = PathRecord(dgid=destination)
        elif isinstance(destination, int):
            destination = PathRecord(dlid=destination)
        if isinstance(destination, PathRecord):
            request = PathRequest(destination, **flags)
        else:
            request = AddressRequest(
                Address.of(destination), source and Address.of(source), **flags
            )
        pending = pending or Pending()
        self.daemon.resolver.resolve(request, pending)
        return pending

    async def path(self, destination, source=None, **flags):
        return (await self.ask(destination, source, **flags)).path

    async def status(self, destination, source=None, **flags):
        return (await self.ask(destination, source, **flags)).status

    def states(self):
        """As `acme cache list` shows the first endpoint, without its own addresses."""
        endpoint, now = self.endpoints[0], trio.current_time()
        found = filter(None, (entry_of(endpoint, key, now) for key in keys_of(endpoint)))
        return {
            str(entry.key.address): entry.condition.name
            for entry in found
            if entry.key.address not in endpoint.addresses
        }

    def sent(self):
        return [packet for packet in self.cluster.packets if packet.source is self.port]

    def sa_mads(self, attribute):
        payloads = [packet.datagram.payload for packet in self.sent()]
        mads = [parse_sa_mad(payload) for payload in payloads if payload[1] == SA_CLASS]
        return [mad for mad in mads if mad.attribute == attribute]

    def path_queries(self):
        return [PATH_RECORD.decode(mad.record) for mad in self.sa_mads(Attribute.PATH_RECORD)]

    def address_requests(self):
        return [packet for packet in self.sent() if is_address_request(packet)]


def is_address_request(packet):
    payload = packet.datagram.payload
    return payload[1] == ACM_CLASS and isinstance(parse_peer_message(payload), PeerRequest)


@attrs.define
class Cluster:
    subnet: Subnet
    nursery: trio.Nursery
    nodes: list = attrs.Factory(list)
    packets: list = attrs.Factory(list)  # all that were sent, lost ones too
    options: dict = attrs.Factory(dict)  # for each daemon, unless it is given others
    lose: object = None  # a function that picks packets to lose
    subnets: list = attrs.Factory(lambda self: [self.subnet], takes_self=True)

    def add(self, pkeys=(0xFFFF,), rails=(1,)):
        """The next host, with no daemon yet. It has `rails[k]` adapters on `subnets[k]`."""
        while len(self.subnets) < len(rails):
            self.subnets.append(Subnet(self.subnet.random, len(self.subnets)))
            self.subnets[-1].tap = self.tap
            self.nursery.start_soon(self.subnets[-1].run)
        first, *others = (each for each, count in zip(self.subnets, rails) for _ in range(count))
        self.nodes.append(Node(self, SimulatedMachine(first, len(self.nodes) + 1, pkeys, others)))
        return self.nodes[-1]

    async def start_hosts(self, count, rails=(1,), **options):
        return [await self.add(rails=rails).start(**options) for _ in range(count)]

    def tap(self, packet):
        self.packets.append(packet)
        return not (self.lose and self.lose(packet))


@asynccontextmanager
async def open_cluster(seed=0):
    """Fails if a daemon has logged an internal error."""
    async with trio.open_nursery() as nursery:
        cluster = Cluster(Subnet(Random(seed)), nursery)
        cluster.subnet.tap = cluster.tap
        nursery.start_soon(cluster.subnet.run)
        try:
            yield cluster
        finally:
            for node in cluster.nodes:
                for record in node.log.records:
                    if record.exc_info:
                        raise record.exc_info[1]
        nursery.cancel_scope.cancel()

"""Whenever the daemon restarts or crashes, each request is answered exactly once."""

import contextlib
import logging
import os
import select
import socket
import sys

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from ibacm.serve import protocol
from ibacm.serve.handover import Handover, pack, unpack
from ibacm.serve.journal import Journal
from ibacm.service.descriptors import memory_file
from libacm.wire import Status
from tests.lab_driver import PROJECT
from tests.messages import PERF_QUERY, lookup, message, take_replies
from tests.served_cluster import open_site, settle

HOST2 = lookup("host2")
ENDINGS = "restart", "crash"


def content_of(fd):
    return os.pread(fd, 1 << 30, 0)


class Node:
    """host1 under a stand-in for systemd, whose store keeps a copy of each descriptor."""

    def __init__(self, site):
        self.site = site
        self.store = {}

    async def start(self, content=None, packed=None):
        log = self.site.host1.log
        await self.site.host1.stop()
        await self.site.host1.start()
        self.journal = Journal(None if content is None else memory_file("journal", content), log)
        stored = [os.dup(fd) for fd in self.stored()]
        others = list(unpack(packed)) if packed else []
        self.handover = Handover(self.journal, log, stored, others, self._store)
        self.server = self.site.host1.daemon.server
        await self.site.cluster.nursery.start(self.server.run, [self.site.listener], self.handover)

    def _store(self, descriptors):
        for fd in descriptors:
            if (inode := os.fstat(fd).st_ino) not in self.store:
                self.store[inode] = os.dup(fd)
        return True

    def stored(self):
        for inode, fd in list(self.store.items()):
            poll = select.poll()
            poll.register(fd, 0)
            if poll.poll(0):
                os.close(self.store.pop(inode))
        return list(self.store.values())

    async def restart(self):
        self.server.hand_over()
        await self._replace(
            content_of(self.journal.fd), self.handover.pack_clients(with_stored=False)
        )

    async def crash(self, content=None):
        """The next process gets the journal as it is now, and only what is in the store."""
        content = content_of(self.journal.fd) if content is None else content
        self.server.hand_over()
        os.close(self.handover.pack_clients(with_stored=False))
        await self._replace(content, None)

    async def _replace(self, content, packed):
        await settle()
        self.close_process()
        await self.start(content, packed)

    def close_process(self):
        for fd in self.journal.fd, *self.handover._stored:
            os.close(fd)

    async def connect(self):
        """A client that is a second old."""
        client = await self.site.connect()
        await trio.sleep(1)
        return client


@contextlib.asynccontextmanager
async def open_node():
    async with open_site() as site:
        node = Node(site)
        await node.start()
        yield node
        node.server.hand_over()
        os.close(node.handover.pack_clients(with_stored=False))
        node.close_process()
        for fd in node.store.values():
            os.close(fd)


@pytest.fixture
async def node(autojump_clock):
    async with open_node() as node:
        yield node


async def check_nothing_more_comes(client):
    await trio.sleep(60)
    assert (await client.ask(lookup("host3", tid=99))).tid == 99


@pytest.mark.parametrize("ending", ENDINGS)
async def test_waiting_half_sent_and_unread_requests(autojump_clock, node, ending):
    waiting, half, deep, deaf = [await node.connect() for _ in range(4)]
    await deaf.ask(HOST2)
    unread = await deaf.stuff(HOST2) // len(HOST2)
    node.site.cluster.subnet.delay = lambda: 0.5
    await waiting.send(lookup("host3", tid=1))
    await half.send(lookup("host2", tid=2)[:100])
    await deep.send(*(lookup("host3", tid=tid) for tid in range(1000)))
    await settle()
    for _ in range(2):
        await getattr(node, ending)()
    node.site.cluster.subnet.delay = lambda: 0.001

    assert [(reply.tid, reply.path.dlid) for reply in await waiting.receive()] == [(1, 13)]
    assert (await half.ask(HOST2[100:])).tid == 2
    found = sorted((reply.tid, reply.path.dlid) for reply in await deep.receive(1000))
    assert found == [(tid, 13) for tid in range(1000)]
    assert {reply.path.dlid for reply in await deaf.receive(unread)} == {12}
    for client in waiting, half, deep, deaf:
        await check_nothing_more_comes(client)
    assert node.journal.restarts == 2


async def test_only_a_crash_loses_a_young_connection(autojump_clock, node):
    young = await node.site.connect()
    await settle()
    assert not node.stored()
    await node.restart()
    assert (await young.ask(HOST2)).path.dlid == 12
    younger = await node.site.connect()
    await settle()
    await node.crash()
    assert await younger.is_hung_up_on()
    assert (await young.ask(HOST2)).path.dlid == 12


@pytest.mark.parametrize("moment", ["hit", "write"])
async def test_a_crash_during_a_cache_hit(autojump_clock, node, monkeypatch, hit_loop, moment):
    """After the read the request is still owed, and after the write it is not."""
    client, contents = await node.connect(), []
    await client.ask(lookup("192.0.2.2", None))
    await trio.sleep(1)
    owner, name = (node.site.host1.machine, "source_for") if moment == "hit" else (os, "write")
    real = getattr(owner, name)

    def spy(*arguments):
        result = real(*arguments)
        contents.append(content_of(node.journal.fd))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, spy)
        patch.delattr(protocol, "parse_resolve")
        assert (await client.ask(lookup("192.0.2.2", None, tid=5))).status == 0
    if (hit_loop, moment) == ("compiled", "write"):  # it makes the system call itself
        contents.append(content_of(node.journal.fd))
    await node.crash(contents[0])
    if moment == "hit":
        assert [(reply.tid, reply.path.dlid) for reply in await client.receive()] == [(5, 12)]
    await check_nothing_more_comes(client)


async def test_a_stored_client_that_is_closed_is_hung_up_on_and_forgotten(autojump_clock, node):
    rude, leaving = await node.connect(), await node.connect()
    assert len(node.stored()) == 2
    await rude.send(message(PERF_QUERY, length=3))
    leaving.close()
    assert await rude.is_hung_up_on()
    await node.site.check_bystander()
    await trio.sleep(1)
    assert (node.stored(), node.journal.connections) == ([], {})


async def test_the_journal_shrinks_again(autojump_clock, node):
    client = await node.connect()
    empty = len(content_of(node.journal.fd))
    await client.send(lookup("nobody") * 500)
    await settle()
    assert len(content_of(node.journal.fd)) > 500 * len(HOST2)
    await client.receive(500)
    await trio.sleep(1)
    assert len(content_of(node.journal.fd)) == empty


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:-1],
    "flipped": lambda content: content[:-1] + b"\xff",
    "later": lambda content: content[:4104] + (2).to_bytes(4, sys.byteorder) + content[4108:],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_journal_keeps_the_connections(autojump_clock, node, damage):
    idle, waiting = await node.connect(), await node.connect()
    await waiting.send(lookup("nobody"))
    await settle()
    await node.crash(DAMAGE[damage](content_of(node.journal.fd)))
    (line,) = node.site.host1.log.lines("journal")
    assert ("has version 2" if damage == "later" else "is damaged") in line
    await idle.send(lookup("nobody"))
    await settle()
    await node.crash()
    assert (await idle.receive())[0].status == Status.ETIMEDOUT
    await check_nothing_more_comes(waiting)


async def test_a_journal_that_cannot_be_written_is_not_believed(autojump_clock, node, monkeypatch):
    client = await node.connect()
    await client.send(lookup("nobody"))
    await trio.sleep(1)
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    await client.receive()
    monkeypatch.undo()
    await node.crash()
    assert node.site.host1.log.lines("cannot write the journal")
    await check_nothing_more_comes(client)


async def test_the_kernels_requests_are_passed_on(autojump_clock, node):
    with socket.socket(socket.AF_UNIX) as sock:
        waiting = node.handover.kernel_requests(sock)
        waiting["key"] = b"request"
        await node.restart()
        assert not waiting, "so the old process sends no failure"
        assert list(node.handover.kernel_requests(sock).values()) == [b"request"]


def test_one_descriptor_holds_more_than_one_message_can():
    pairs = [socket.socketpair() for _ in range(260)]
    inodes = [os.fstat(ours.fileno()).st_ino for ours, _ in pairs]
    received = list(unpack(pack([ours.detach() for ours, _ in pairs])))
    assert [os.fstat(fd).st_ino for fd in received] == inodes
    for fd, (_, theirs) in zip(received, pairs):
        os.close(fd)
        theirs.close()


def test_the_journal_of_version_1_is_read(caplog):
    """Every later release must pass this."""
    content = (PROJECT / "fixtures/journal-1.bin").read_bytes()
    read = Journal(memory_file("journal", content), logging.getLogger("test"))
    os.close(read.fd)
    found = {
        inode: (list(saved.waiting.elements()), saved.unread, saved.unsent)
        for inode, saved in read.saved.items()
    }
    assert found == {
        101: ([lookup("host2", tid=2)], lookup("host4")[:50], b""),
        102: ([], b"", b"rest of a reply"),
        104: ([], lookup("host5", tid=5), b""),
    }
    assert (read.restarts, caplog.text) == (4, "")


steps = st.one_of(
    st.tuples(st.just("send"), st.integers(0, 2), st.integers(1, 20_000)),
    st.tuples(st.just("read"), st.integers(0, 2), st.integers(1, 50_000)),
    st.tuples(st.sampled_from([*ENDINGS, "wait"]), st.just(0), st.integers(0, 600)),
)


@settings(deadline=None, max_examples=10)
@given(st.lists(steps, max_size=20))
def test_any_mixture_of_traffic_restarts_and_crashes(script):
    names = "host2", "host3", "host2", "nobody"
    stream = b"".join(lookup(names[tid % 4], tid=tid) for tid in range(400))

    async def play():
        async with open_node() as node:
            node.site.cluster.subnet.delay = lambda: 0.05
            clients = [await node.connect() for _ in range(3)]
            for fd in node.stored():  # small, so that replies are left half written
                with socket.socket(fileno=os.dup(fd)) as sock:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            sent, received = [0] * 3, [bytearray() for _ in clients]
            for action, index, amount in script:
                with trio.move_on_after(0.001):
                    if action == "send":
                        data = stream[sent[index] :][:amount]
                        sent[index] += await clients[index].socket.send(data)
                    elif action == "read":
                        received[index] += await clients[index].socket.recv(amount)
                if action in ENDINGS:
                    await getattr(node, action)()
                await trio.sleep(amount / 1000 if action == "wait" else 0.001)
            for client, count, data in zip(clients, sent, received):
                await client.send(stream[count:])
                client.socket.shutdown(socket.SHUT_WR)
                with trio.fail_after(60):
                    while more := await client.socket.recv(65536):
                        data += more
                replies = sorted(take_replies(data), key=lambda reply: reply.tid)
                assert ([reply.tid for reply in replies], data) == (list(range(400)), b"")
                lids = [0 if reply.status else reply.path.dlid for reply in replies]
                assert lids == [12, 13, 12, 0] * 100

    trio.run(play, clock=MockClock(autojump_threshold=0))

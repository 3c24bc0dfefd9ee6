"""Keeps connections open, and their requests answered, from one process to the next.

A restart and a crash are the same to the next process: it is given descriptors, and the journal
says what each is owed. They differ only in how the descriptors get there. Under systemd, every
connection that lasts goes into the descriptor store, in case of a crash. A process that stops in
good order also sends the others, packed into one descriptor.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import trio

from .connection import Client, Connection
from .journal import Journal, Saved
from .shares import Shares, user_of

# systemd compares each new descriptor with all that it holds, so storing them takes quadratic time.
# The unit's FileDescriptorStoreMax leaves room for closed ones that it has yet to drop.
MOST_STORED = 8192

_DELAY = 0.4  # a connection that closes sooner costs nothing here
_PER_MESSAGE = 253  # the kernel's SCM_MAX_FD

Store = Callable[[Sequence[int]], bool]


class Handover:
    """`stored` came from the descriptor store, and `others` did not. `store` says if it worked."""

    def __init__(
        self,
        journal: Journal,
        log: logging.Logger,
        stored: Sequence[int] = (),
        others: Sequence[int] = (),
        store: Store | None = None,
    ) -> None:
        self.journal = journal
        self._log = log
        self._store = store
        self._stored = set(stored)
        self._shares = Shares(MOST_STORED)
        self._due = trio.Event()
        self.descriptors: list[int] = []  # the clients', while no server has them
        self.kernel_waiting: dict[Hashable, bytes] = {}
        inodes = set()
        for fd in *stored, *others:
            if (inode := os.fstat(fd).st_ino) in inodes:
                os.close(fd)  # it came both ways
            else:
                inodes.add(inode)
                self.descriptors.append(fd)

    def restore(self, connection: Connection) -> Saved:
        """What an inherited connection is owed. Call `journal.rewrite` once all have it back."""
        self.journal.add(connection, os.fstat(connection.fd).st_ino)
        if isinstance(connection, Client) and connection.fd in self._stored:
            self._shares.add(user_of(connection))
        return self.journal.saved.pop(connection.inode, Saved())

    def kernel_requests(self, sock: socket.socket) -> dict[Hashable, bytes]:
        """Those that wait for a reply, for the caller to keep current.

        Only a `rewrite` records them, since after a crash the kernel times out and asks the SA.
        """
        connection = Connection(sock.fileno())
        self.kernel_waiting = connection.waiting
        connection.waiting.update(enumerate(self.restore(connection).waiting.elements()))
        return connection.waiting

    def record(self, connection: Connection, *, about_to_send: bool = False) -> None:
        """Call it after each change, and before each write."""
        if connection.inode:
            self.journal.record(connection, about_to_send=about_to_send)
            if self.journal.record_count:
                self._due.set()

    def note_accepted(self) -> None:
        if self._store:
            self._due.set()

    def note_closed(self, client: Client) -> None:
        self.journal.remove(client)
        if client.fd in self._stored:
            self._stored.remove(client.fd)
            self._shares.remove(user_of(client))
        self._due.set()

    async def wait_until_due(self) -> None:
        """An idle daemon has no timer here."""
        await self._due.wait()
        await trio.sleep(_DELAY)
        self._due = trio.Event()

    def housekeep(self, clients: Callable[[], Iterable[Client]]) -> list[Client]:
        """Store new connections, and shorten the journal. Returns those that are new to it."""
        new = self._store_new(clients(), self._store) if self._store else []
        if self.journal.needs_rewrite:
            self.journal.rewrite()
        return new

    def _store_new(self, clients: Iterable[Client], store: Store) -> list[Client]:
        new, left_out = [], 0
        for client in clients:
            if client.fd in self._stored:
                continue
            if self._shares.has_room(user_of(client)):
                self._shares.add(user_of(client))
                self.journal.add(client, os.fstat(client.fd).st_ino)
                new.append(client)
            else:
                left_out += 1
        if left_out:
            self._log.warning("too many clients: a crash would disconnect %d of them", left_out)
        if new:
            self.journal.rewrite()  # first, so that no stored connection lacks its requests
        for start in range(0, len(new), _PER_MESSAGE):
            batch = new[start : start + _PER_MESSAGE]
            if store([client.fd for client in batch]):
                self._stored.update(client.fd for client in batch)
            else:
                self._due.set()
                for client in batch:
                    self._shares.remove(user_of(client))
        return new

    def release(self, clients: Iterable[Client]) -> None:
        """Take the clients from a server that stops in good order, and record them for good."""
        for client in clients:
            self.journal.add(client, os.fstat(client.fd).st_ino)
            self.descriptors.append(client.fd)
        self.journal.rewrite()
        for connection in self.journal.connections.values():
            # The lookups fail as this process winds down, and that must reach nobody.
            connection.inode = 0
            connection.waiting.clear()

    def pack_clients(self, *, with_stored: bool) -> int:
        """One descriptor that holds the clients', which are closed here. Raises OSError."""
        skipped = set() if with_stored else self._stored
        return pack([fd for fd in self.descriptors if fd not in skipped])


def pack(descriptors: Sequence[int]) -> int:
    """A socket with these in its receive queue. Raises OSError."""
    # Unlike a stream, it does not hang up when the sender closes, so systemd keeps it.
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with sender, receiver:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        for start in range(0, len(descriptors), _PER_MESSAGE):
            socket.send_fds(sender, [b"\0"], descriptors[start : start + _PER_MESSAGE])
        for fd in descriptors:
            os.close(fd)
        return receiver.detach()


def unpack(packed: int) -> Iterator[int]:
    """The descriptors that `pack` put in a socket, which is closed."""
    with socket.socket(fileno=packed) as receiver, contextlib.suppress(BlockingIOError):
        receiver.setblocking(False)
        while descriptors := socket.recv_fds(receiver, 1, _PER_MESSAGE)[1]:
            for fd in descriptors:
                os.set_inheritable(fd, False)
                yield fd

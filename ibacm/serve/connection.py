"""What the daemon holds for a connection that is doing more than hitting the cache."""

from __future__ import annotations

import enum
import select
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from socket import socket

import attrs


class Buffer(bytearray):
    """Bytes that come at the back and go at the front, so the journal needs only the change."""

    __slots__ = ("kept", "recorded")

    def __init__(self) -> None:
        self.recorded = 0  # how many bytes the journal has
        self.kept = 0  # how many of those are still here

    def drop(self, count: int) -> None:
        del self[:count]
        self.kept = max(0, self.kept - count)


@attrs.define(eq=False, weakref_slot=False)
class Connection:
    """All that must survive a restart, for a client or for the kernel's netlink socket."""

    fd: int
    inode: int = 0  # its name in the journal, or 0 while it is not in the journal
    unread: Buffer = attrs.Factory(Buffer)
    unsent: Buffer = attrs.Factory(Buffer)
    waiting: dict[Hashable, bytes] = attrs.Factory(dict)  # requests without an answer yet
    # Not yet in the journal: whether each request began or ended its wait.
    changes: list[tuple[bool, bytes]] = attrs.Factory(list)

    def begin_waiting(self, key: Hashable, request: bytes) -> None:
        self.waiting[key] = request
        if self.inode:
            self.changes.append((True, request))

    def end_waiting(self, key: Hashable) -> None:
        request = self.waiting.pop(key, None)
        if request and self.inode:
            self.changes.append((False, request))


class EpollSet(enum.Enum):
    """The other sets are members of the main one, so each has the turns of only one client."""

    MAIN = enum.auto()
    BULK = enum.auto()  # local clients, while they have a backlog
    REMOTE = enum.auto()


@attrs.define(eq=False, weakref_slot=False)
class Client(Connection):
    is_remote: bool = False  # on another machine
    is_surplus: bool = False  # past the limit on clients, so its requests get ENOMEM
    user: int | None = None  # None until it is looked up, which only a limit calls for
    slot: int = 0  # its caller's, in `Usage`
    excess_answers: int = 0  # those that came when `unsent` was already full
    epoll_set: EpollSet = EpollSet.MAIN
    events: int = select.EPOLLIN
    has_backlog: bool = False  # `unread` may hold whole requests
    is_corked: bool = False  # answers are being gathered for one write
    has_ended: bool = False  # it will send no more, but may still be reading
    is_closed: bool = False

    @property
    def wanted_set(self) -> EpollSet:
        if self.is_remote:
            return EpollSet.REMOTE
        return EpollSet.BULK if self.has_backlog else EpollSet.MAIN

    @property
    def is_plain(self) -> bool:
        """Whether its next read is the start of a request that may be answered at once."""
        return self.epoll_set is EpollSet.MAIN and not (
            self.unread or self.unsent or self.has_ended or self.is_remote or self.is_surplus
        )


@contextmanager
def as_socket(fd: int) -> Iterator[socket]:
    """A socket object that leaves the descriptor open."""
    sock = socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()

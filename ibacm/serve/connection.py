"""What the server keeps for a client that is doing more than hitting the cache."""

from __future__ import annotations

import enum
import select

import attrs


class Lane(enum.Enum):
    """Each is an epoll set. A whole side lane gets as many turns as one client in the main lane."""

    MAIN = enum.auto()
    BULK = enum.auto()  # local clients, while they have a backlog
    REMOTE = enum.auto()


@attrs.define(eq=False, weakref_slot=False)
class Client:
    fd: int
    is_remote: bool = False  # on another machine
    is_surplus: bool = False  # past the limit on clients, so its requests get ENOMEM
    unread: bytes = b""
    unsent: bytearray = attrs.Factory(bytearray)
    waiting: int = 0  # requests without an answer yet
    parked: int = 0  # answers that came when `unsent` was already full
    lane: Lane = Lane.MAIN
    events: int = select.EPOLLIN
    has_backlog: bool = False  # `unread` may hold whole requests
    is_corked: bool = False  # answers are being gathered for one write
    has_ended: bool = False  # it will send no more, but may still be reading
    is_closed: bool = False

    @property
    def due_lane(self) -> Lane:
        return Lane.REMOTE if self.is_remote else Lane.BULK if self.has_backlog else Lane.MAIN

    @property
    def is_plain(self) -> bool:
        """Whether its next read is the start of a request that may be answered at once."""
        return self.lane is Lane.MAIN and not (
            self.unread or self.unsent or self.has_ended or self.is_remote or self.is_surplus
        )

"""What the server keeps for a client that is doing more than hitting the cache."""

from __future__ import annotations

import select

import attrs


@attrs.define(eq=False, weakref_slot=False)
class Client:
    fd: int
    is_remote: bool = False  # on another machine
    is_surplus: bool = False  # past the limit on clients, so its requests get ENOMEM
    unread: bytes = b""
    unsent: bytearray = attrs.Factory(bytearray)
    waiting: int = 0  # requests without an answer yet
    events: int = select.EPOLLIN
    is_corked: bool = False  # answers are being gathered for one write
    has_ended: bool = False  # it will send no more, but may still be reading
    is_closed: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether its next read is the start of a request that may be answered at once."""
        return not (
            self.unread or self.unsent or self.has_ended or self.is_remote or self.is_surplus
        )

"""Finds a cached answer by the request's bytes, so that a repeated request is never parsed."""

from __future__ import annotations

from libacm.wire import ENTRY, HEADER

from ..resolve.destination import Destination
from .protocol import PATH_ENTRY_START

# What many answers have in common: the first 8 bytes of the request and of the reply, and the
# reply's bytes before and after the path.
ReplyTemplate = tuple[bytes, bytes, bytes, bytes]

_PATH_END = HEADER.size + ENTRY.size
_LONGEST_REQUEST = HEADER.size + 3 * ENTRY.size  # librdmacm's: source, destination and a hint


class ReplyCache:
    """It holds no paths, only the way to a cache entry, so it cannot outlast what the cache knows.

    What it does assume is the choice of endpoint and source: hence `clear` and `forget_routed`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.entries: dict[
            bytes, tuple[Destination, ReplyTemplate]
        ] = {}  # by the bytes after the header
        self._forms: dict[ReplyTemplate, ReplyTemplate] = {}
        self._routed: set[bytes] = set()
        self.generation = 0

    def remember(self, request: bytes, reply: bytes, entry: Destination) -> None:
        if len(request) > _LONGEST_REQUEST:
            return
        if max(len(self.entries), len(self._forms)) >= self._limit:
            self.clear()
        key = request[HEADER.size :]
        form = request[:8], reply[:8], PATH_ENTRY_START, reply[_PATH_END:]
        self.entries[key] = entry, self._forms.setdefault(form, form)
        if len(reply) > _PATH_END:
            self._routed.add(key)

    def forget_routed(self) -> None:
        """Drop the answers whose source we chose: the routing table may now choose another."""
        self.generation += 1
        for key in self._routed:
            self.entries.pop(key, None)
        self._routed.clear()

    def clear(self) -> None:
        self.generation += 1
        self.entries.clear()
        self._forms.clear()
        self._routed.clear()

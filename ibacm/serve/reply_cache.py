"""Finds a cached answer by the request's bytes, so that a repeated request is never parsed."""

from __future__ import annotations

from libacm.wire import ENTRY, HEADER

from ..cache.answers import CachedPath

_NO_TID = bytes(8)
_PATH_END = HEADER.size + ENTRY.size
_LONGEST_REQUEST = HEADER.size + 3 * ENTRY.size  # librdmacm's: source, destination and a hint


class ReplyCache:
    """Each reply is served only while the cache entry that it was made from is good.

    It also rests on the choice of endpoint and source: hence `clear` and `forget_routed`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # By the request. Both it and the reply have a tid of 0, as all of librdmacm's do.
        self._replies: dict[bytes, tuple[CachedPath, bytes]] = {}
        self._routed: set[bytes] = set()
        self.generation = 0

    def __len__(self) -> int:
        return len(self._replies)

    def hit(self, request: bytes, now: float) -> bytes | None:
        """The reply, if `request` is exactly one request that was answered before. Counts it."""
        if found := self._replies.get(request):
            cached, reply = found
        elif found := self._replies.get(request[:8] + _NO_TID + request[16:]):
            cached, reply = found
            reply = reply[:8] + request[8:16] + reply[16:]
        else:
            return None
        if now >= cached.good_until:
            return None
        cached.hits += 1
        cached.counters.repeats += 1
        return reply

    def remember(self, request: bytes, reply: bytes, cached: CachedPath) -> None:
        if len(request) > _LONGEST_REQUEST:
            return
        if len(self._replies) >= self._limit:
            self.clear()
        key = request[:8] + _NO_TID + request[16:]
        self._replies[key] = cached, reply[:8] + _NO_TID + reply[16:]
        if len(reply) > _PATH_END:
            self._routed.add(key)

    def forget_routed(self) -> None:
        """Drop the answers whose source we chose: the routing table may now choose another."""
        self.generation += 1
        for key in self._routed:
            self._replies.pop(key, None)
        self._routed.clear()

    def clear(self) -> None:
        self.generation += 1
        self._replies.clear()
        self._routed.clear()

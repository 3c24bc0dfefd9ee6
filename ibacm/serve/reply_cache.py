"""Finds a cached answer by the request's bytes, so that a repeated request is never parsed."""

from __future__ import annotations

from libacm.wire import ENTRY, HEADER

from ..cache.answers import CachedPath

_PATH_END = HEADER.size + ENTRY.size
_LONGEST_REQUEST = HEADER.size + 3 * ENTRY.size  # librdmacm's: source, destination and a hint


class ReplyCache:
    """Each reply is served only while the cache entry that it was made from is good.

    It also rests on the choice of endpoint and source: hence `clear` and `forget_routed`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # By the request's bytes after its tid: the entry, the request's bytes before the tid, and
        # the reply's before and after it.
        self._replies: dict[bytes, tuple[CachedPath, bytes, tuple[bytes, bytes], bytes]] = {}
        self._starts: dict[bytes, bytes] = {}  # so that equal ones are one object
        self._routed: set[bytes] = set()
        self.generation = 0

    def __len__(self) -> int:
        return len(self._replies)

    def hit(self, request: bytes, now: float) -> bytes | None:
        """The reply, if `request` is exactly one request that was answered before. Counts it."""
        found = self._replies.get(request[16:])
        if found:
            cached, start, around_tid, path = found
            if now < cached.good_until and request[:8] == start and path is cached.path:
                cached.hits += 1
                cached.counters.repeats += 1
                return request[8:16].join(around_tid)
        return None

    def remember(self, request: bytes, reply: bytes, cached: CachedPath) -> None:
        if len(request) > _LONGEST_REQUEST:
            return
        if max(len(self._replies), len(self._starts)) >= self._limit:
            self.clear()
        key, shared = request[16:], self._starts.setdefault
        start, reply_start = shared(request[:8], request[:8]), shared(reply[:8], reply[:8])
        self._replies[key] = cached, start, (reply_start, reply[16:]), cached.path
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
        self._starts.clear()
        self._routed.clear()

"""Looks on each of the node's subnets for a name or a GID, when a request names no source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from libacm.wire import Status

from ..base.context import Context
from ..cache.keys import Key
from ..resolve.requests import Answer, Reply
from .endpoint import Endpoint

Ask = Callable[[Endpoint, Reply], None]


def in_search_order(endpoints: Sequence[Endpoint], key: Key) -> list[Endpoint]:
    """Those that have found the destination before come first."""
    if len(endpoints) < 2:
        return list(endpoints)
    return sorted(endpoints, key=lambda endpoint: not endpoint.has_found(key))


class Search:
    """Asks the likeliest endpoint, and all the others as soon as that fails or is slow.

    The first path is the answer, and ends the other lookups. If there is none, the answer is the
    error of the endpoint that was asked first.
    """

    def __init__(
        self, context: Context, endpoints: Sequence[Endpoint], key: Key, ask: Ask, reply: Reply
    ) -> None:
        """`endpoints` has one for each subnet, the primary one first."""
        self._context = context
        self._primary = endpoints[0]
        self._key = key
        self._ask = ask
        self._reply = reply
        self._first, *self._unasked = in_search_order(endpoints, key)
        self._waiting: set[Endpoint] = set()
        self._replies: dict[Endpoint, Reply] = {}
        self._error: Answer | None = None
        self._queries = 0

    def start(self) -> None:
        self._ask_through(self._first)
        if self._unasked:
            self._first.lookups.call_when_slow(self._ask_the_others)

    def _ask_the_others(self) -> None:
        while self._unasked:
            self._ask_through(self._unasked.pop(0))

    def _ask_through(self, endpoint: Endpoint) -> None:
        self._waiting.add(endpoint)
        self._replies[endpoint] = functools.partial(self._take, endpoint)
        self._ask(endpoint, self._replies[endpoint])

    def _take(self, endpoint: Endpoint, answer: Answer) -> None:
        self._waiting.remove(endpoint)
        self._queries += answer.queries
        if not answer.status:
            self._unasked.clear()
            for other, reply in self._replies.items():
                if other is not endpoint:
                    other.lookups.withdraw(self._key, reply)
            # The hit loop keeps one endpoint for all destinations, so it may only be the primary.
            entry = answer.entry if endpoint is self._primary else None
            source = None if self._key.is_port else endpoint.info.default_source
            self._reply(
                attrs.evolve(answer, chosen_source=source, entry=entry, queries=self._queries)
            )
            return
        if endpoint is self._first:
            self._error = answer
        if self._unasked:
            self._ask_the_others()
        elif self._error and not self._waiting:
            self._first.info.counters.count_reply(self._error.status)
            if self._key.is_port and self._error.status == Status.ENODATA and self._queries:
                self._context.report(f"cannot resolve {self._key.address}: no subnet has that port")
            self._reply(attrs.evolve(self._error, queries=self._queries))

"""Gets each whole request its answer, within the limits on requests in flight."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import trio

from libacm.wire import HEADER, Status

from ..resolve.requests import Answer
from ..resolve.resolver import Resolver
from . import protocol
from .connection import Client
from .reply_cache import ReplyCache

# With more requests waiting than this, their memory matters more than making their repeats cheap.
_CROWD = 4096
_NO_GENERATION = -1


@attrs.define(eq=False)
class _Share:
    """What the local clients, or the remote ones, have the daemon hold for them."""

    limit: int
    waiting: int = 0
    parked: int = 0


class Dispatcher:
    def __init__(
        self,
        resolver: Resolver,
        memo: ReplyCache,
        send: Callable[[Client, bytes], None],
        node_query: protocol.NodeQuery,
    ) -> None:
        self._node_query = node_query
        self._resolver = resolver
        self._limits = resolver.context.limits
        self._memo = memo
        self._send = send
        self._local = _Share(self._limits.requests)
        self._remote = _Share(self._limits.remote_requests)

    def handle(self, client: Client, request: bytes) -> None:
        """An answer that is ready at once is only added to `client.unsent`."""
        try:
            if not protocol.is_resolve(request):
                client.unsent += protocol.query_reply(request, self._resolver, self._node_query)
            elif client.is_surplus:
                self._refuse(client, request, Status.ENOMEM)
            elif not self._repeat(client, request):
                self._resolve(client, request)
        except Exception:
            self._log_fault()
            client.unsent += protocol.reply_to(request, Status.EINVAL)

    def answer(self, client: Client, request: bytes, generation: int, answer: Answer) -> None:
        share = self._share_of(client)
        client.waiting -= 1
        share.waiting -= 1
        reply = protocol.resolve_reply(request, answer)
        if answer.cached and generation == self._memo.generation and not client.is_remote:
            self._memo.remember(request, reply, answer.cached)
        if len(client.unsent) >= self._limits.unsent_bytes:
            client.parked += 1
            share.parked += 1
        self._send(client, reply)

    def release_parked(self, client: Client) -> None:
        """The client has read its answers, or is gone."""
        self._share_of(client).parked -= client.parked
        client.parked = 0

    def _repeat(self, client: Client, request: bytes) -> bool:
        found = self._memo.entries.get(request[HEADER.size :])
        if not found:
            return False
        entry, (request_start, reply_start, before, after) = found
        if trio.current_time() >= entry.good_until or request[:8] != request_start:
            return False
        entry.hits += 1
        entry.tally.repeats += 1
        client.unsent += b"".join((reply_start, request[8:16], before, entry.path, after))
        return True

    def _resolve(self, client: Client, request: bytes) -> None:
        try:
            parsed = protocol.parse_resolve(request, client.is_remote)
        except protocol.Refused as refusal:
            self._refuse(client, request, refusal.status)
            return
        share = self._share_of(client)
        if not self._has_room(client, share):
            self._refuse(client, request, Status.ENOMEM)
            return
        client.waiting += 1
        share.waiting += 1
        pending = _Pending(self, client, request, self._memo.generation)
        try:
            self._resolver.resolve(parsed, pending)
        except Exception:
            self._log_fault()
            pending(Answer(Status.EINVAL))
        if share.waiting > _CROWD:
            pending.shrink()

    def _has_room(self, client: Client, share: _Share) -> bool:
        limits, half = self._limits, share.limit // 2
        if not client.waiting:
            # librdmacm asks one at a time, so half the share is kept for such clients.
            return share.waiting < share.limit
        if share.parked >= half and client.waiting >= limits.short_pipeline:
            # Otherwise each connection that never reads could leave us megabytes of answers.
            return False
        return share.waiting < half and client.waiting < limits.requests_per_client

    def _share_of(self, client: Client) -> _Share:
        return self._remote if client.is_remote else self._local

    def _refuse(self, client: Client, request: bytes, status: Status) -> None:
        # As in C, a failed SA query is no error of the daemon's.
        self._resolver.count_refusal(Status.SUCCESS if protocol.is_sa_query(request) else status)
        client.unsent += protocol.resolve_reply(request, Answer(status))

    def _log_fault(self) -> None:
        # Hanging up would be worse than an error: librdmacm's next request would raise SIGPIPE.
        self._resolver.context.log.exception("internal error; answering the request with EINVAL")


class _Pending:
    """A request that waits for its answer. There may be 100,000, so it is not a closure."""

    __slots__ = ("_client", "_dispatcher", "_generation", "_request")

    def __init__(
        self, dispatcher: Dispatcher, client: Client, request: bytes, generation: int
    ) -> None:
        self._dispatcher = dispatcher
        self._client = client
        self._request = request
        self._generation = generation

    def shrink(self) -> None:
        """Keep only what the reply needs, and so nothing for the memo."""
        if not protocol.is_sa_query(self._request):
            self._request, self._generation = self._request[: HEADER.size], _NO_GENERATION

    def __call__(self, answer: Answer) -> None:
        request, self._request = self._request, b""
        if request:  # after an internal error, the resolver may answer as well
            self._dispatcher.answer(self._client, request, self._generation, answer)

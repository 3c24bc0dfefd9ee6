"""Gets each whole request its answer, within the limits on requests in flight."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from libacm.wire import Status

from ..resolve.requests import Answer
from ..topology.resolver import Resolver
from . import protocol
from .accounting import Accounting
from .connection import Client
from .hits import Hits
from .shapes import TID_END, TID_START


@attrs.define(eq=False)
class _Share:
    """What the local clients, or the remote ones, have the daemon hold for them."""

    limit: int
    waiting: int = 0
    excess_answers: int = 0


class Dispatcher:
    def __init__(
        self,
        resolver: Resolver,
        hits: Hits,
        accounting: Accounting,
        send: Callable[[Client, bytes], None],
        node_query: protocol.NodeQuery,
    ) -> None:
        self._node_query = node_query
        self._resolver = resolver
        self._limits = resolver.context.limits
        self._hits = hits
        self._accounting = accounting
        self._send = send
        self._local = _Share(self._limits.requests)
        self._remote = _Share(self._limits.remote_requests)

    def handle(self, client: Client, request: bytes) -> None:
        """An answer that is ready at once is only added to `client.unsent`."""
        try:
            if not protocol.is_resolve(request):
                client.unsent.extend(
                    protocol.query_reply(request, self._resolver, self._node_query)
                )
            elif client.is_surplus:
                self._refuse(client, request, Status.ENOMEM)
            elif not client.is_remote and (reply := self._hits.answer_client(request, client.slot)):
                client.unsent.extend(reply)
            else:
                self._hits.forget_tables()
                self._resolve(client, request)
        except Exception:
            self._log_fault()
            client.unsent.extend(protocol.reply_to(request, Status.EINVAL))

    def answer(self, pending: _Pending, request: bytes, answer: Answer) -> None:
        client = pending.client
        share = self._share_of(client)
        client.end_waiting(pending)
        share.waiting -= 1
        reply = protocol.resolve_reply(request, answer)
        if len(client.unsent) >= self._limits.unsent_bytes:
            client.excess_answers += 1
            share.excess_answers += 1
        self._send(client, reply)
        if pending.generation == self._hits.generation and not client.is_remote:
            self._hits.learn_from_client(request, answer)

    def release_excess(self, client: Client) -> None:
        """The client has read its answers, or is gone."""
        self._share_of(client).excess_answers -= client.excess_answers
        client.excess_answers = 0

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
        share.waiting += 1
        pending = _Pending(self, client, request, self._hits.generation)
        try:
            tid = request[TID_START:TID_END]
            self._accounting.take_from_client(client.slot, tid, parsed, pending)
        except Exception:
            self._log_fault()
            pending(Answer(Status.EINVAL))
        if pending.request:
            client.begin_waiting(pending, request)

    def _has_room(self, client: Client, share: _Share) -> bool:
        limits, half = self._limits, share.limit // 2
        if not client.waiting:
            # librdmacm asks one at a time, so half the share is kept for such clients.
            return share.waiting < share.limit
        if share.excess_answers >= half and len(client.waiting) >= limits.short_pipeline:
            # Otherwise each connection that never reads could leave us megabytes of answers.
            return False
        return share.waiting < half and len(client.waiting) < limits.requests_per_client

    def _share_of(self, client: Client) -> _Share:
        return self._remote if client.is_remote else self._local

    def _refuse(self, client: Client, request: bytes, status: Status) -> None:
        is_sa_query = protocol.is_sa_query(request)
        self._accounting.count_refusal(client.slot, status, is_sa_query=is_sa_query)
        client.unsent.extend(protocol.resolve_reply(request, Answer(status)))

    def _log_fault(self) -> None:
        # Hanging up would be worse than an error: librdmacm's next request would raise SIGPIPE.
        self._resolver.context.log.exception("internal error; answering the request with EINVAL")


class _Pending:
    """A request that waits for its answer. There may be 100,000, so it is not a closure."""

    __slots__ = ("_dispatcher", "client", "generation", "request")

    def __init__(
        self, dispatcher: Dispatcher, client: Client, request: bytes, generation: int
    ) -> None:
        self._dispatcher = dispatcher
        self.client = client
        self.request = request  # empty once it is answered
        self.generation = generation  # of the shapes, when it was asked

    def __call__(self, answer: Answer) -> None:
        request, self.request = self.request, b""
        if request:  # after an internal error, the resolver may answer as well
            self._dispatcher.answer(self, request, answer)

"""Counts and logs each request for its caller, on its way to the resolver or to the observer."""

from __future__ import annotations

import functools
import logging

import attrs

from libacm.addresses import Address
from libacm.path import PATH_RECORD
from libacm.wire import Status

from ..base.usage import ACME, KERNEL_OTHER, KERNEL_REPEAT, is_rdma_cm
from ..resolve.requests import AddressRequest, Answer, PathRequest, Reply, Request, is_like_a_jobs
from ..topology.resolver import Resolver
from .observer import Observer

_STATUS_NAMES = {status.value: status.name for status in Status}


class Accounting:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._context = resolver.context
        self._usage = resolver.context.usage
        self.observer = Observer(resolver.context)

    def resolve(self, slot: int, request: Request, reply: Reply) -> None:
        """As `Resolver.resolve`. `slot` is the caller's, in `Usage`."""
        self._resolver.resolve(request, functools.partial(self._answer, slot, request, reply))

    def take_from_client(
        self, slot: int, transaction_id: bytes, request: Request, reply: Reply
    ) -> None:
        """librdmacm leaves the ID zero. libacm never does, but the C `ib_acme` does too."""
        is_tool = any(transaction_id) or self._usage.identities[slot] == ACME
        if is_tool or not is_like_a_jobs(request):
            self.resolve(slot, request, reply)
        else:
            take = self.decline if self._context.options.observe else self.resolve
            take(slot, attrs.evolve(request, is_from_job=True), reply)

    def decline(self, slot: int, request: Request, reply: Reply) -> None:
        """Reply with an error at once, so that the caller asks the SA itself."""
        note = functools.partial(self._note_declined, slot, request, reply)
        self._resolver.resolve(attrs.evolve(request, decline=True), note)

    def _note_declined(self, slot: int, request: Request, reply: Reply, answer: Answer) -> None:
        would_hit = self.observer.note(slot, answer.declined)
        tally = self._usage.tallies[slot]
        tally.requests += 1
        tally.declined += 1
        tally.would_hit += would_hit
        cache = "had the path" if would_hit else "did not have the path"
        self._log(slot, request, f"declined while observing; the cache {cache}")
        reply(Answer(answer.status or Status.ENODATA))

    def count_refusal(self, slot: int, status: int, *, is_sa_query: bool = False) -> None:
        """Count a request that got this error before it could reach the resolver."""
        # As in C, a failed SA query is no error of the daemon's.
        self._resolver.count_refusal(Status.SUCCESS if is_sa_query else status)
        self._count(slot, None, Answer(status))

    def _answer(self, slot: int, request: Request, reply: Reply, answer: Answer) -> None:
        self._count(slot, request, answer)
        reply(answer)

    def _count(self, slot: int, request: Request | None, answer: Answer) -> None:
        tally = self._usage.tallies[slot]
        tally.requests += 1
        tally.queries_sent += answer.queries
        if answer.status:
            tally.failed += 1
        else:
            tally.cached += answer.is_hit
            tally.queries_saved += not answer.queries
        if self._context.log.isEnabledFor(logging.DEBUG):
            self._log(slot, request, _outcome(answer))

    def _log(self, slot: int, request: Request | None, outcome: str) -> None:
        if self._context.log.isEnabledFor(logging.DEBUG):
            caller = self._usage.identities[slot]
            self._context.log.debug("%s asked for %s: %s", caller, _destination(request), outcome)


class KernelAccounting:
    """Stands in for the resolver, for the kernel's requests."""

    def __init__(self, accounting: Accounting, resolver: Resolver) -> None:
        self._accounting = accounting
        self._context = resolver.context
        self._usage = resolver.context.usage
        self._other = self._usage.slot_of(KERNEL_OTHER)

    def resolve(self, request: Request, reply: Reply) -> None:
        slot, is_from_cm = self._other, False
        if isinstance(request, PathRequest):
            slot = self._usage.kernel_slot(request.path.service_id)
            is_from_cm = is_rdma_cm(request.path.service_id)
        if not self._context.options.observe:
            return self._accounting.resolve(slot, request, reply)
        if is_from_cm and slot == self._other and self._accounting.observer.take_repeat():
            slot = self._usage.slot_of(KERNEL_REPEAT)
        self._accounting.decline(slot, request, reply)

    def count_refusal(self, status: int) -> None:
        self._accounting.count_refusal(self._other, status)


def _destination(request: Request | None) -> str:
    if request is None:
        return "a path"
    if isinstance(request, AddressRequest):
        return str(request.destination)
    path = request.path
    return f"LID {path.dlid}" if path.dlid else str(Address.of(path.dgid))


def _outcome(answer: Answer) -> str:
    if answer.status:
        return f"failed with {_STATUS_NAMES.get(answer.status, answer.status)}"
    path = PATH_RECORD.decode(answer.path)
    return f"LID {path.dlid}, SL {path.sl}, {'from the cache' if answer.is_hit else 'looked up'}"

"""What a client can ask, each as steps on one connection within one deadline."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

from . import reports
from .addresses import Lid
from .connection import Connection
from .errors import AcmError, ConnectionLost, ServiceError, refusal
from .path import PathRecord
from .queries import STATUS_AT, Answer, Outcome, Query, address_query, read_outcome, to_address
from .reports import Endpoint
from .steps import Deadline, Steps
from .wire import ByteOrder, Counters, Status

Progress = Callable[[], object]


def connect(connection: Connection, deadline: Deadline) -> Steps[str]:
    """The name of the service that was found."""
    yield from connection.open(deadline)
    return connection.service_name


def resolve(connection: Connection, deadline: Deadline, query: Query) -> Steps[PathRecord]:
    outcomes: dict[int, Outcome] = {}
    yield from _resolve_batch(connection, deadline, [(0, query)], outcomes.__setitem__)
    if isinstance(outcomes[0], AcmError):
        raise outcomes[0]
    return outcomes[0].path


def resolve_all(
    connection: Connection,
    deadline: Deadline,
    queries: Sequence[Query | AcmError],
    progress: Progress | None,
) -> Steps[list[Outcome]]:
    """An outcome for each query, in order. Every answer starts the time-out anew."""
    outcomes: list[Outcome | None] = [None] * len(queries)

    def record(index: int, outcome: Outcome) -> None:
        outcomes[index] = outcome
        if progress is not None:
            progress()
        deadline.renew()

    batch: list[tuple[int, Query]] = []
    for index, query in enumerate(queries):
        if isinstance(query, AcmError):
            record(index, query)
        else:
            batch.append((index, query))
    try:
        yield from _resolve_batch(connection, deadline, batch, record)
    except ServiceError as error:
        for index, _ in batch:
            if outcomes[index] is None:
                record(index, error)
    return cast("list[Outcome]", outcomes)


def _resolve_batch(
    connection: Connection,
    deadline: Deadline,
    batch: list[tuple[int, Query]],
    record: Callable[[int, Outcome], None],
    may_borrow: bool = True,
) -> Steps[None]:
    """Resolve numbered queries. Names that lack a source borrow one, if the daemon insists."""
    source = connection.borrowed_source
    # A source borrowed earlier may have been taken from the daemon since.
    needs_source = Status.ESRCADDR if source else Status.EDESTTYPE
    refused: list[tuple[int, bytes]] = []
    unsent = deque(range(len(batch)))
    postponed: list[int] = []

    def request(query: Query) -> bytes:
        if source and query.lacks_source:
            return address_query(to_address(query.destination), source, query.flags).request
        return query.request

    def deliver(place: int, reply: bytes, final: bool = not may_borrow) -> None:
        index, query = batch[place]
        if reply[STATUS_AT] == needs_source and query.lacks_source and not final:
            refused.append((place, reply))
            # Hold back the rest: each refusal counts as an error in the daemon.
            postponed.extend(unsent)
            unsent.clear()
            return
        outcome = read_outcome(query, reply)
        if source and query.lacks_source and isinstance(outcome, Answer):
            outcome = Answer(outcome.path, source)
        record(index, outcome)

    requests = [request(query) for _, query in batch]
    yield from connection.exchange(requests, unsent, deliver, deadline)
    if not refused:
        return
    try:
        connection.borrowed_source = reports.default_source(
            (yield from endpoints(connection, deadline))
        )
    except ConnectionLost:  # a daemon of 2011 has no endpoint query
        connection.borrowed_source = None
    if connection.borrowed_source:
        postponed[:0] = [place for place, _ in refused]
    else:
        for place, reply in refused:
            deliver(place, reply, final=True)
    again = [batch[place] for place in postponed]
    yield from _resolve_batch(connection, deadline, again, record, may_borrow=False)


def paths_of(outcomes: list[Outcome]) -> list[PathRecord | AcmError]:
    return [each.path if isinstance(each, Answer) else each for each in outcomes]


def perf(connection: Connection, deadline: Deadline, which: object) -> Steps[Counters]:
    """The totals for 0, else the counters of the endpoint with that number or address."""
    is_number = isinstance(which, int) and not isinstance(which, (Lid, bool))
    chosen = cast(int, which) if is_number else to_address(which)
    if chosen == 0:
        reply = yield from _ask_totals(connection, deadline)
    else:
        reply = yield from connection.ask(reports.counters_request(chosen), deadline)
    if reply[STATUS_AT] == Status.ESRCADDR and isinstance(chosen, int) and chosen:
        # The C daemon takes the number for a port's as well, but finds an endpoint by address.
        found = yield from _find_endpoint(connection, deadline, chosen, 0)
        if found and found.addresses:
            request = reports.counters_request(reports.listed_address(found.addresses[0]))
            reply = yield from connection.ask(request, deadline)
    if status := reply[STATUS_AT]:
        raise refusal(status, f"read the counters of {f'endpoint {chosen}' if chosen else 'ibacm'}")
    return reports.read_counters(reply)


def _ask_totals(connection: Connection, deadline: Deadline) -> Steps[bytes]:
    """Today's C daemon and that of 2011 each hang up on the other's byte order."""
    order = connection.counter_order
    try:
        return (yield from connection.ask(reports.counters_request(0, order), deadline))
    except ConnectionLost:
        other: ByteOrder = sys.byteorder if order == "big" else "big"
    reply = yield from connection.ask(reports.counters_request(0, other), deadline)
    connection.counter_order = other
    return reply


def endpoint(connection: Connection, deadline: Deadline, number: int, port: int) -> Steps[Endpoint]:
    found = yield from _find_endpoint(connection, deadline, number, port)
    if found is None:
        raise refusal(Status.EINVAL, f"read endpoint {number}", "there is none; see `acme -e`")
    return found


def endpoints(connection: Connection, deadline: Deadline) -> Steps[list[Endpoint]]:
    listed = []
    for number in range(1, reports.MAX_NUMBER + 1):
        found = yield from _find_endpoint(connection, deadline, number, 0)
        if found is None:
            break
        listed.append(found)
    return listed


def _find_endpoint(
    connection: Connection, deadline: Deadline, number: int, port: int
) -> Steps[Endpoint | None]:
    reply = yield from connection.ask(reports.endpoint_request(number, port), deadline)
    if reply[STATUS_AT] == Status.EINVAL:
        return None
    if status := reply[STATUS_AT]:
        raise refusal(status, f"read endpoint {number}")
    return reports.read_endpoint(reply, number)

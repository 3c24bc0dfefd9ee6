"""How far an endpoint trusts the source of each row.

The cache numbers all that it learns, and a row keeps the sequence number from when its data was
made. An event takes a number too. So an event puts all older rows in doubt without touching one.

| Trust   | Holds for                                                                          |
| ------- | ---------------------------------------------------------------------------------- |
| trusted | rows made after the last event                                                     |
| sampled | an older table, once 32 of its routes have been confirmed and none has been wrong, |
|         | while a next table is due                                                          |
| doubted | all other rows                                                                     |

Without the sample, the first job after an event would send the SM one query for each pair of
nodes. While a table is trusted, news of one peer changes only that peer's rows: every node hears
the same news, and they must not all fetch their tables because one node was replaced.
"""

from __future__ import annotations

import attrs

from .policy import Trust
from .state import PAST, Origin

SAMPLE_SIZE = 32


class Sources:
    """Each argument called `sequence` is the cache's next sequence number."""

    def __init__(self) -> None:
        # The sequence numbers of the last port event; of the last reason to doubt only the routes;
        # and of a restart, until it is clear that no event was missed during it.
        self._event = self.routes_doubted = self._gap = 0
        self._table = 0  # when the last table was asked for
        self.is_table_due = False
        self.has_sample_failed = False
        self._checking: set[bytes] = set()  # the GIDs in the sample whose checks are under way
        self._agreed = 0

    @property
    def address_epoch(self) -> int:
        """Addresses from before this sequence number are in doubt."""
        return max(self._event, self._gap)

    @property
    def route_epoch(self) -> int:
        """Routes from before this sequence number are in doubt."""
        return max(self._event, self._gap, self.routes_doubted)

    def of_address(self, sequence: int) -> Trust:
        return Trust.TRUSTED if sequence >= self.address_epoch else Trust.DOUBTED

    def of_route(self, origin: Origin, sequence: int) -> Trust:
        if sequence >= self.route_epoch:
            return Trust.TRUSTED
        is_sampled = self._agreed >= SAMPLE_SIZE and self.can_sample(origin, sequence)
        return Trust.SAMPLED if is_sampled else Trust.DOUBTED

    # Events.

    def note_event(self, sequence: int) -> None:
        self._event = sequence
        self._start_sample()

    def doubt_routes(self, sequence: int, *, check_each: bool) -> None:
        """With `check_each`, no sample stands for the table's routes."""
        self.routes_doubted = sequence
        self._start_sample()
        self.has_sample_failed |= check_each

    def begin_gap(self, sequence: int) -> None:
        self._gap = sequence

    def end_gap(self, *, was_quiet: bool) -> None:
        if not was_quiet:
            self._event = self.address_epoch
        self._gap = 0

    def note_table(self, asked: int) -> None:
        self._table = asked
        if asked > self.route_epoch:
            self.has_sample_failed = False
            self._start_sample()

    def note_failed_fetch(self) -> None:
        """The next table may never come, so no sample counts until one has."""
        self.has_sample_failed = True

    def note_wrong_route(self) -> None:
        self.has_sample_failed |= self._table < self.route_epoch

    # The sample.

    def can_sample(self, origin: Origin, sequence: int) -> bool:
        """With no next table, a route outside the sample would never be checked."""
        is_from_old_table = origin is Origin.TABLE and sequence < self.route_epoch
        return is_from_old_table and self.is_table_due and not self.has_sample_failed

    def is_outside_sample(self, gid: bytes) -> bool:
        """True if the sample has all its routes, and the route to this port is not among them."""
        return len(self._checking) + self._agreed >= SAMPLE_SIZE and gid not in self._checking

    @property
    def is_sample_decided(self) -> bool:
        return self.has_sample_failed or self._agreed >= SAMPLE_SIZE

    def begin_check(self, gid: bytes) -> None:
        if not self.is_outside_sample(gid):
            self._checking.add(gid)

    def end_check(self, gid: bytes) -> None:
        """If the check had no answer, the next route that is used takes its place."""
        self._checking.discard(gid)

    def note_agreement(self, gid: bytes) -> None:
        self._checking.discard(gid)
        self._agreed += 1

    def _start_sample(self) -> None:
        self._checking, self._agreed = set(), 0


@attrs.define
class RouteFileTrust:
    """Whether a route file that is read now can be trusted. A port keeps it across its endpoints.

    A file's data is as old as the file, however late it is read. Times here are Unix times.
    """

    version: str = ""  # of the file that was last read
    is_outdated: bool = False  # that version is, whatever its time says
    _doubted_at: float = PAST
    _gap: float = PAST  # the time of a restart, until it is clear that no event was missed

    @property
    def doubted_at(self) -> float:
        return max(self._doubted_at, self._gap)

    def doubt(self, now: float) -> None:
        self._doubted_at, self.is_outdated = max(self._doubted_at, now), bool(self.version)

    def begin_gap(self, now: float) -> None:
        self._gap = now

    def end_gap(self, *, was_quiet: bool) -> None:
        if not was_quiet:
            self.doubt(self._gap)
        self._gap = PAST

    def take(self, version: str, written_at: float) -> bool:
        """Note the file that has been read, and say whether it is trusted."""
        was_outdated = self.is_outdated and version == self.version
        self.version, self.is_outdated = version, was_outdated or written_at <= self.doubted_at
        return not self.is_outdated

"""The seven counters of the client protocol, and the figures that are ours alone."""

from __future__ import annotations

import array
import bisect
import collections
import enum
import time
from typing import Any

import attrs

from libacm import wire
from libacm.wire import Status


class Count(enum.IntEnum):
    ERROR = 0
    RESOLVE = 1
    NO_DATA = 2
    ADDR_QUERY = 3
    ADDR_CACHE = 4
    ROUTE_QUERY = 5
    ROUTE_CACHE = 6


class Counters:
    """The counters of a daemon, or of one of its endpoints.

    `hits` are the requests that a hit loop has answered. Each is a resolve and a route
    cache hit, here and in the total; adding them up only when asked keeps a hit cheap.
    """

    __slots__ = ("_parts", "_total", "hits", "own")

    def __init__(self, total: Counters | None = None) -> None:
        self.own = [0] * len(Count)
        self.hits = array.array("Q", [0])  # a buffer, which C can add to
        self._total = total
        self._parts: dict[str, Counters] = {}

    def part(self, key: str) -> Counters:
        """An endpoint's counters. They outlive it, so a port that bounces keeps them."""
        if key not in self._parts:
            self._parts[key] = Counters(self)
        return self._parts[key]

    def count(self, counter: Count) -> None:
        self.own[counter] += 1
        if self._total:
            self._total.own[counter] += 1

    def count_reply(self, status: int) -> None:
        if status:
            self.count(Count.NO_DATA if status == Status.ENODATA else Count.ERROR)

    def read(self) -> wire.Counters:
        values = self.own.copy()
        hits = sum(each.hits[0] for each in (self, *self._parts.values()))
        values[Count.RESOLVE] += hits
        values[Count.ROUTE_CACHE] += hits
        return wire.Counters(*values)

    def dump(self) -> dict[str, list[int]]:
        return {key: list(each.read()) for key, each in {"": self, **self._parts}.items()}

    def restore(self, saved: dict[str, list[int]]) -> None:
        for key, values in saved.items():
            (self.part(key) if key else self).own = list(wire.Counters(*map(int, values)))


LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@attrs.define
class Histogram:
    """`counts[i]` are the times over the previous bound and up to bound i; the last, all above."""

    counts: list[int] = attrs.Factory(lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.seconds += seconds


_MOST_ERRORS = 10


class Stage(enum.Enum):
    ADDRESS = "address"
    ROUTE = "route"


@attrs.define
class Audits:
    """One endpoint's comparisons of a cached route with the SA's."""

    audits: int = 0  # that the SA has answered
    mismatches: int = 0
    changed_peers: int = 0  # only that one port had moved or left
    last_mismatch: float = 0.0  # in Unix time; 0 for never


@attrs.define
class Statistics:
    retries: collections.Counter[Stage] = attrs.Factory(collections.Counter)
    timeouts: collections.Counter[Stage] = attrs.Factory(collections.Counter)
    drops: collections.Counter[str] = attrs.Factory(collections.Counter)  # datagrams, by reason
    sa_busy: int = 0
    stale_answers: int = 0
    audits: dict[str, Audits] = attrs.Factory(dict)  # by endpoint, like the counters
    found: Histogram = attrs.Factory(Histogram)  # how long lookups took, by their outcome
    failed: Histogram = attrs.Factory(Histogram)
    last_errors: list[tuple[float, str]] = attrs.Factory(list)
    _error_kinds: list[object] = attrs.Factory(list)

    def note_error(self, kind: object, message: str) -> None:
        """The commonest kind makes room, so a flood of one hides no other."""
        self.last_errors.append((time.time(), message))
        self._error_kinds.append(kind)
        if len(self.last_errors) > _MOST_ERRORS:
            oldest = self._error_kinds.index(max(self._error_kinds, key=self._error_kinds.count))
            del self.last_errors[oldest], self._error_kinds[oldest]

    def dump(self) -> dict[str, Any]:
        return {
            "retries": {stage.value: count for stage, count in self.retries.items()},
            "timeouts": {stage.value: count for stage, count in self.timeouts.items()},
            "drops": self.drops,
            "sa_busy": self.sa_busy,
            "stale_answers": self.stale_answers,
            "audits": {key: attrs.asdict(each) for key, each in self.audits.items()},
            "found": attrs.asdict(self.found),
            "failed": attrs.asdict(self.failed),
            "last_errors": self.last_errors,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.retries.update({Stage(name): count for name, count in saved["retries"].items()})
        self.timeouts.update({Stage(name): count for name, count in saved["timeouts"].items()})
        self.drops.update(saved["drops"])
        self.sa_busy, self.stale_answers = saved["sa_busy"], saved["stale_answers"]
        self.audits = {key: Audits(**each) for key, each in saved.get("audits", {}).items()}
        self.found, self.failed = Histogram(**saved["found"]), Histogram(**saved["failed"])
        self.last_errors = [(when, message) for when, message in saved["last_errors"]]
        self._error_kinds = [None] * len(self.last_errors)

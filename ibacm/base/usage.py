"""Who asks the daemon for paths, and what came of it: the figures behind `acme usage`."""

from __future__ import annotations

import array
import collections
import enum
import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

MOST_ROWS = 1024
# So that no one user, and not the remote hosts together, can take all the rows.
MOST_ROWS_OF_ONE = 32

OTHERS = "(others)"  # the name of a row that takes the callers for which there is no room
UNNAMED = "(unknown)"

# The kernel's users of the RDMA CM, by the port that their servers listen on by default.
KERNEL_PORTS = {
    445: "SMB Direct",
    987: "Lustre",
    3260: "iSER",
    4420: "NVMe-oF",
    5445: "SMB Direct",
    16385: "RDS",
    18634: "RDS",
    20049: "NFS",
}
# An RDMA CM service ID is one of these port spaces (IPoIB, TCP, UDP, IB), then a 16-bit port.
_PORT_SPACES = frozenset([0x0002, 0x0106, 0x0111, 0x013F])


class Kind(str, enum.Enum):
    PROGRAM = "program"
    KERNEL = "kernel"
    REMOTE = "remote"
    ACME = "acme"


class Identity(NamedTuple):
    kind: Kind
    name: str  # a program's is its user's text
    uid: int | None = None

    def __str__(self) -> str:
        if self.kind is Kind.PROGRAM:
            return f"{self.name} of {'an unknown user' if self.uid is None else f'user {self.uid}'}"
        if self.kind is Kind.KERNEL:
            return f"the kernel ({self.name})"
        return self.name


ACME = Identity(Kind.ACME, "acme")
IPOIB = Identity(Kind.KERNEL, "IPoIB")
KERNEL_OTHER = Identity(Kind.KERNEL, "other")
# librdmacm turns to the kernel when it is declined, and the kernel then asks us for the same path.
KERNEL_REPEAT = Identity(Kind.KERNEL, "for declined programs")


@attrs.define
class Tally:
    """A field's name is its JSON key."""

    requests: int = 0
    cached: int = 0  # answered from the cache
    failed: int = 0
    queries_sent: int = 0  # to the SA
    queries_saved: int = 0  # paths given with no SA query of their own
    # Under `observe yes`:
    declined: int = 0
    would_hit: int = 0  # declined, though the cache had the answer
    audits_agreed: int = 0
    audits_differed: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*map(sum, zip(_counts_of(self), _counts_of(other))))


_counts_of = operator.attrgetter(*attrs.fields_dict(Tally))  # much faster than `attrs.astuple`


class Usage:
    """A row for each caller. A row keeps its number, its slot, for as long as the process runs.

    A hit loop counts a hit with `hits[slot] += 1`. All else is counted in `tallies[slot]`.
    """

    def __init__(self) -> None:
        self.since = time.time()
        self.hits = array.array("Q", bytes(8 * MOST_ROWS))  # never resized: C holds its buffer
        self.slots: dict[bytes, int] = {}  # of recent processes, by their SO_PEERCRED bytes
        self.identities: list[Identity] = []
        self.tallies: list[Tally] = []
        self._slot_of: dict[Identity, int] = {}
        self._row_counts: collections.Counter[Identity] = collections.Counter()
        for kind in Kind.PROGRAM, Kind.REMOTE:
            self._add(Identity(kind, OTHERS))
        for identity in ACME, KERNEL_REPEAT:
            self._add(identity)
        self._ipoib, self._kernel_other = self._add(IPOIB), self._add(KERNEL_OTHER)
        self._by_port = {
            port: self.slot_of(Identity(Kind.KERNEL, name)) for port, name in KERNEL_PORTS.items()
        }

    def slot_of(self, identity: Identity) -> int:
        """The caller's own row if there is room for it, and otherwise one that it shares."""
        if identity not in self._slot_of:
            others = identity._replace(name=OTHERS)
            if len(self.identities) >= MOST_ROWS:
                return self._slot_of.get(others, self._slot_of[Identity(identity.kind, OTHERS)])
            if self._row_counts[others] >= MOST_ROWS_OF_ONE and identity != others:
                return self.slot_of(others)
            self._row_counts[others] += 1
            self._add(identity)
        return self._slot_of[identity]

    def kernel_slot(self, service_id: int) -> int:
        """IPoIB is the kernel's only user that names no service."""
        if is_rdma_cm(service_id):
            return self._by_port.get(service_id & 0xFFFF, self._kernel_other)
        return self._kernel_other if service_id else self._ipoib

    def rows(self) -> Iterator[tuple[Identity, Tally]]:
        """The callers that have asked for a path."""
        for identity, tally, hits in zip(self.identities, self.tallies, self.hits):
            if hits or tally.requests:
                row = tally + Tally(requests=hits, cached=hits, queries_saved=hits)
                # A probe makes no connection, and another machine cannot use this port's paths.
                if identity.kind in (Kind.ACME, Kind.REMOTE):
                    row.queries_saved = 0
                yield identity, row

    def totals(self) -> dict[str, Tally]:
        """By kind. The kernel's repeats are left out, since they are counted for the programs."""
        totals = {kind.value: Tally() for kind in Kind}
        for identity, tally in self.rows():
            if identity != KERNEL_REPEAT:
                totals[identity.kind.value] += tally
        return totals

    def dump(self) -> dict[str, Any]:
        rows = [[*identity, attrs.asdict(tally)] for identity, tally in self.rows()]
        return {"since": self.since, "rows": rows}

    def restore(self, saved: dict[str, Any]) -> None:
        self.since = float(saved["since"])
        for kind, name, uid, counts in saved["rows"]:
            identity = Identity(Kind(kind), str(name), None if uid is None else int(uid))
            if identity.kind is Kind.KERNEL and identity not in self._slot_of:
                identity = KERNEL_OTHER  # a service that only a later release knows
            tally = Tally(*(int(counts.get(field.name, 0)) for field in attrs.fields(Tally)))
            self.tallies[self.slot_of(identity)] += tally

    def _add(self, identity: Identity) -> int:
        slot = self._slot_of[identity] = len(self.identities)
        self.identities.append(identity)
        self.tallies.append(Tally())
        return slot


def of_this_node(totals: Mapping[str, Tally]) -> Tally:
    """The sum for the callers that make connections from this node."""
    return totals.get(Kind.PROGRAM, Tally()) + totals.get(Kind.KERNEL, Tally())


def is_rdma_cm(service_id: int) -> bool:
    return service_id >> 16 in _PORT_SPACES

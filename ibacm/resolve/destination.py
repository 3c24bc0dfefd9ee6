"""One cache entry.

What an entry knows decides its state; nothing stores the state itself.

    INIT           nothing, though it may remember a failure
    QUERY_ADDR     nothing, and peers are being asked
    ADDR_RESOLVED  the GID (an entry for a LID or a GID starts here)
    QUERY_ROUTE    the GID, and the SA is being asked
    READY          a path

A port event leaves a READY entry *suspect*: it keeps its path, to be checked on its next use.
"""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING

import attrs

from libacm.addresses import NO_GID, Address, AddressType, Gid
from libacm.path import PathRecord

if TYPE_CHECKING:
    from ..fabric.interface import PortState
    from ..limits import Quota
    from ..peers.client import AddressQuery
    from ..peers.responder import PendingResponse
    from ..sa.client import Query
    from .counters import Tally
    from .peers import Peer
    from .requests import Reply

NEVER = math.inf
PAST = -math.inf


class State(enum.Enum):
    INIT = enum.auto()
    QUERY_ADDR = enum.auto()
    ADDR_RESOLVED = enum.auto()
    QUERY_ROUTE = enum.auto()
    READY = enum.auto()


class Origin(enum.Enum):
    """Where an address or a route came from."""

    LOCAL = "local"
    PRELOADED = "preloaded"
    OVERHEARD = "overheard"  # addresses only
    PEER = "peer"  # addresses only: the owner answered us
    NEIGHBOUR = "neighbour table"  # addresses only
    SA = "SA"  # routes only
    GROUP = "group"  # routes only: route_prot acm


@attrs.frozen(cache_hash=True)
class PathParameters:
    """What a path request asks for beyond its destination. It is part of the cache key."""

    sgid: Gid = NO_GID
    slid: int = 0
    dgid: Gid = NO_GID  # when the request gave a DLID too
    traffic_class: int = 0
    qos_class: int = 0
    service_id: int = 0


PLAIN = PathParameters()


@attrs.frozen
class Failure:
    status: int
    until: float
    news: int  # the cache's count of news when we asked; later news of the peer voids it
    gid: Gid | None


@attrs.define(eq=False, weakref_slot=False)
class Lookup:
    """The work in progress for one destination, however many wait for it."""

    address: Address  # as the client spelt it
    source: Address | None  # None if there is no address to ask for, or only peers wait
    quota: Quota
    started: float | None  # None once it has been timed
    news: int
    waiters: list[Reply] = attrs.Factory(list)
    owed: tuple[PendingResponse, ...] = ()
    question: AddressQuery | None = None
    query: Query | None = None
    grace_ends: float = PAST
    address_is_fresh: bool = False
    is_remote: bool = False  # only clients on other machines want it
    asked_twice: bool = False
    had_second_grace: bool = False
    denial: int = 0  # the SA's status for an address that we are now asking about again
    story: str = ""  # what the log will say of that denial, unless the address turns up


@attrs.define(eq=False, weakref_slot=False)
class Destination:
    key: bytes  # `Address.key`
    variant: PathParameters
    tally: Tally

    # All that a cache hit needs: `path` is the answer until `good_until`.
    path: bytes = b""
    good_until: float = PAST
    hits: int = 0

    route_origin: Origin | None = None
    route_expires: float = PAST
    route_is_suspect: bool = False

    peer: Peer | None = None
    earlier: Destination | None = attrs.field(default=None, repr=False)  # of the peer's entries
    later: Destination | None = attrs.field(default=None, repr=False)
    qpn: int = 0
    address_origin: Origin | None = None
    address_expires: float = PAST
    address_is_suspect: bool = False

    is_overdue: bool = False  # a check has outlasted its grace, so nobody waits for it again
    learnt_at: float = 0.0
    failure: Failure | None = None
    lookup: Lookup | None = None

    @property
    def address(self) -> Address:
        return Address(AddressType(self.key[0]), self.key[1:])

    @property
    def is_port_address(self) -> bool:
        return self.key[0] >= AddressType.GID

    @property
    def gid(self) -> Gid | None:
        """What the SA is asked for. An entry for a LID has none, whatever its path says."""
        if self.key[0] == AddressType.GID:
            return Gid(self.key[1:])
        return self.peer.gid if self.peer and not self.is_port_address else None

    @property
    def lid(self) -> int:
        """0 unless this is the entry for a LID."""
        return int.from_bytes(self.key[1:], "big") if self.key[0] == AddressType.LID else 0

    @property
    def only_its_peer_can_confirm(self) -> bool:
        """A suspect route from the group is renewed as it was made, without the SA."""
        return self.route_origin is Origin.GROUP and self.address_is_suspect

    @property
    def has_address(self) -> bool:
        return self.peer is not None or self.is_port_address

    @property
    def is_local(self) -> bool:
        return self.route_origin is Origin.LOCAL

    @property
    def is_suspect(self) -> bool:
        return self.route_is_suspect or self.address_is_suspect

    @property
    def state(self) -> State:
        if self.path:
            return State.READY
        if self.lookup and self.lookup.query:
            return State.QUERY_ROUTE
        if self.lookup and self.lookup.question:
            return State.QUERY_ADDR
        return State.ADDR_RESOLVED if self.has_address else State.INIT

    def wanted_path(self, port: PortState, pkey: int) -> PathRecord:
        """The query for the SA. It always names our port and partition, or OpenSM picks its own."""
        variant = self.variant
        return PathRecord(
            service_id=variant.service_id,
            dgid=self.gid or variant.dgid,
            sgid=port.gid if variant.sgid == NO_GID else variant.sgid,
            dlid=self.lid,
            slid=(variant.slid or port.lid) if self.is_port_address else 0,
            traffic_class=variant.traffic_class,
            pkey=pkey,
            qos_class=variant.qos_class,
        )

    def refresh(self) -> None:
        """Call after any change to the path, an expiry or a suspicion."""
        if not self.path or self.is_suspect:
            self.good_until = PAST
        elif self.is_port_address:
            self.good_until = self.route_expires
        else:
            self.good_until = min(self.route_expires, self.address_expires)

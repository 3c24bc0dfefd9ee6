"""When a cached address or route may be served. Every change of a row's state is in this module.

A row is VALID from the answer that made it until there is a reason to doubt it. A reason that
concerns the whole port, such as a new SM, makes it SUSPECT: it is probably still right, so
`serve_stale` may serve it while it is checked. A reason that concerns the row itself, such as
another port at its LID, makes it CONTRADICTED: it is probably wrong, and is never served.
Only an answer makes a row VALID again. A check that is slow, unsent or unanswered changes nothing.

The cache numbers all that it learns, and a row keeps the sequence number of its last change. The
epoch is the number of the port's last event. So an event makes all older rows suspect without
touching one, and an answer that was asked for before some news cannot overrule that news.
"""

from __future__ import annotations

import enum
import math
from typing import Protocol

NEVER = math.inf
PAST = -math.inf
AFTER_EVERY_EVENT = 2**63 - 1  # the sequence number of a row that port events do not concern


class State(enum.IntEnum):
    ABSENT = 0
    VALID = 1
    SUSPECT = 2
    CONTRADICTED = 3
    FAILED = 4


class Event(enum.Enum):
    ANSWER = "an answer, or a row of a fetched table or of a trusted file"
    HINT = "a row of a file that may be out of date"
    DOUBT = "a port event, or a gap in which one may have been missed"
    CONTRADICTION = "news that disagrees with the row"
    NO_ANSWER = "a lookup that was denied, timed out or was not sent"
    REMOVAL = "expiry, a flush, or the SA's denial"


class Origin(enum.Enum):
    """Where a row came from. The values are part of the output of `acme cache list`."""

    LOCAL = "local"
    PRELOADED = "preloaded"
    OVERHEARD = "overheard"
    PEER = "peer"  # an address whose owner answered us
    NEIGHBOUR = "neighbour table"
    SA = "SA"
    GROUP = "group"  # a route under `route_prot acm`
    TABLE = "table"


ABSENT, VALID, SUSPECT, CONTRADICTED, FAILED = State

# fmt: off
_TRANSITIONS: dict[Event, tuple[State | None, ...]] = {
    # From:               ABSENT        VALID         SUSPECT       CONTRADICTED  FAILED
    Event.ANSWER:        (VALID,        VALID,        VALID,        VALID,        VALID),
    Event.HINT:          (SUSPECT,      SUSPECT,      SUSPECT,      CONTRADICTED, SUSPECT),
    Event.DOUBT:         (ABSENT,       SUSPECT,      SUSPECT,      CONTRADICTED, ABSENT),
    Event.CONTRADICTION: (CONTRADICTED, CONTRADICTED, CONTRADICTED, CONTRADICTED, None),
    Event.NO_ANSWER:     (FAILED,       VALID,        SUSPECT,      FAILED,       FAILED),
    Event.REMOVAL:       (ABSENT,       ABSENT,       ABSENT,       ABSENT,       ABSENT),
}
# fmt: on


class Row(Protocol):
    state: State
    sequence: int
    expires: float


def after(state: State, event: Event) -> State:
    following = _TRANSITIONS[event][state]
    if following is None:
        raise ValueError(f"a {state.name} row cannot take {event.value}")
    return following


def state_at(row: Row | None, now: float, epoch: int) -> State:
    """Expiry and port events are applied when a row is read."""
    if row is None:
        return ABSENT
    if now >= row.expires:
        return after(row.state, Event.REMOVAL)
    return after(row.state, Event.DOUBT) if row.sequence < epoch else row.state


def combined(address: State, route: State) -> State:
    """A path by name is as good as the worse of its two rows."""
    return max(address, route) if address and route else ABSENT


def may_serve(state: State, serve_stale: bool) -> bool:
    return state is VALID or (state is SUSPECT and serve_stale)


def lifetime(minutes: int) -> float:
    """In seconds. Even with 0, a NODELAY request must be able to come back for its answer."""
    return NEVER if minutes < 0 else max(60.0 * minutes, 1.0)


def staggered(seconds: float, fraction: float) -> float:
    """A file's rows arrive together, so they end within the last quarter of their lifetime."""
    return seconds * (1 - fraction / 4)

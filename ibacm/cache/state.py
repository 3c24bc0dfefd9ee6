"""What a row of the cache records about itself: its state, its origin and its lifetime."""

from __future__ import annotations

import enum
import math

NEVER = math.inf
PAST = -math.inf
AFTER_EVERY_EVENT = 2**63 - 1  # the sequence number of a row that port events do not concern


class State(enum.IntEnum):
    """Snapshots store these numbers."""

    ABSENT = 0  # there is no row, or it has expired, or it says only where a port is
    VALID = 1  # nothing speaks against this row, though its source may be in doubt
    SUSPECT = 2  # it is probably right: an example is a line of a file that may be out of date
    CONTRADICTED = 3  # it is probably wrong: an example is a route to a LID that another port has


ABSENT, VALID, SUSPECT, CONTRADICTED = State


class Origin(enum.Enum):
    """The source of a row. The values are part of the output of `acme cache list`."""

    LOCAL = "local"
    PRELOADED = "preloaded"
    OVERHEARD = "overheard"
    PEER = "peer"  # an address whose owner answered us
    NEIGHBOUR = "neighbour table"
    SA = "SA"
    GROUP = "group"  # a route under `route_prot acm`
    TABLE = "table"


def lifetime(minutes: int) -> float:
    """In seconds. Even with 0, a NODELAY request must be able to come back for its answer."""
    return NEVER if minutes < 0 else max(60.0 * minutes, 1.0)


def staggered(seconds: float, fraction: float) -> float:
    """A file's rows arrive together, so they end within the last quarter of their lifetime."""
    return seconds * (1 - fraction / 4)

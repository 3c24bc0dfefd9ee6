"""Decides what may be served. The lookups, the hit loop and the listing obey `decide`.

A row is *confirmed* if nothing speaks against it and its source is trusted. Only a confirmed row
is served without more ado. A row that is contradicted, expired or missing is never served.

Between these lies the *unconfirmed* row, such as any row after a port event. It is probably still
right, and serving it keeps jobs starting while the SA is away. That is called a stale answer, and
it takes all of these:

- The administrator allows it, with `serve_stale`.
- The caller is a client, which asks again if its connection fails. The kernel does not: IPoIB
  keeps a path until the next event. The kernel gets a confirmed path, or is declined and asks
  the SA itself.
- Nobody has refused to confirm the row. Only silence permits a stale answer.
- The row has been checked, and the check has had no answer in time. The one exception is a table
  that is trusted as sampled, where the checks of other rows stand for this one's.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .state import SUSPECT, VALID, Origin, State


class Trust(enum.Enum):
    """In the source of a row, as of the time when that row was made. See `trust.py`."""

    TRUSTED = enum.auto()
    SAMPLED = enum.auto()
    DOUBTED = enum.auto()


class Failed(enum.Enum):
    """How the last lookup of the destination failed, while that is remembered."""

    NO = enum.auto()
    SILENCE = enum.auto()  # the query timed out, or could not be sent
    DENIAL = enum.auto()  # the answer was an error, of whatever kind


class Caller(enum.Enum):
    KERNEL = enum.auto()
    CLIENT = enum.auto()


class Facts(NamedTuple):
    state: State
    origin: Origin | None  # None if there is no row
    trust: Trust
    failed: Failed
    caller: Caller
    serve_stale: bool


class Decision(enum.IntEnum):
    """From best to worst. A path by name rests on two rows, and gets the worse decision."""

    SERVE = enum.auto()
    SERVE_STALE = enum.auto()
    CHECK_THEN_STALE = enum.auto()  # look it up, and serve it as stale if that takes too long
    LOOK_UP = enum.auto()
    REFUSE = enum.auto()  # with the remembered failure


def decide(facts: Facts) -> Decision:
    state, origin, trust, failed, caller, serve_stale = facts
    if state is VALID and trust is Trust.TRUSTED:
        return Decision.SERVE
    accepts_stale = serve_stale and caller is Caller.CLIENT
    if state in (VALID, SUSPECT) and accepts_stale and failed is not Failed.DENIAL:
        is_sampled = state is VALID and origin is Origin.TABLE and trust is Trust.SAMPLED
        is_checked = is_sampled or failed is Failed.SILENCE
        return Decision.SERVE_STALE if is_checked else Decision.CHECK_THEN_STALE
    return Decision.LOOK_UP if failed is Failed.NO else Decision.REFUSE

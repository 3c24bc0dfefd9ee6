"""The reply to `acme usage`. It follows the rules of `schema`."""

# The annotations are read at run time, where Python 3.9 has no `X | None`.

from typing import Optional

import attrs

from ..base.usage import Kind, Tally, Usage


@attrs.define(kw_only=True)
class CallerUsage(Tally):
    kind: str  # a value of `Kind`
    name: str
    uid: Optional[int]


@attrs.frozen(kw_only=True)
class UsageReport:
    since: float  # in Unix time
    observing: bool
    serves_kernel: bool
    complete: bool  # no row is hidden from the user who asked
    callers: list[CallerUsage]
    totals: dict[str, Tally]  # by kind, with the hidden rows


def report_usage(
    usage: Usage, observing: bool, only_uid: Optional[int], *, serves_kernel: bool
) -> UsageReport:
    """With `only_uid`, leave out remote hosts and the programs of other users."""
    rows = list(usage.rows())
    callers = [
        CallerUsage(kind=caller.kind.value, name=caller.name, uid=caller.uid, **attrs.asdict(tally))
        for caller, tally in rows
        if only_uid is None or caller.uid == only_uid or caller.kind in (Kind.KERNEL, Kind.ACME)
    ]
    return UsageReport(
        since=usage.since,
        observing=observing,
        serves_kernel=serves_kernel,
        complete=len(callers) == len(rows),
        callers=callers,
        totals=usage.totals(),
    )

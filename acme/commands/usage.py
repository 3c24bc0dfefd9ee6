"""`acme usage`: who asks the daemon for paths, and what that saves."""

from __future__ import annotations

import argparse
import pwd
import time
from collections.abc import Iterator

from ibacm.admin.protocol import Command
from ibacm.admin.usage import CallerUsage, UsageReport
from ibacm.base.usage import Kind, Tally, of_this_node
from libacm.addresses import printable

from .. import subcommands
from ..control import Control, read_reply
from ..subcommands import counted, duration
from ..terminal import Parser, print_json, table

_HELP = subcommands.described(
    "Show who has asked the daemon for paths: each program and its user, the kernel's services,"
    " remote hosts, and acme itself. Only root sees remote hosts and other users' programs.",
    ["0  the daemon answers, whether or not anything uses it", subcommands.NO_DAEMON],
    ["acme usage", "acme usage --json | jq .totals.kernel"],
    """\
REQUESTS   requests for a path
CACHED     those answered from the cache
FAILED     those that got an error
SENT       SA queries sent for them
SAVED      SA queries that the caller did not have to send
After `observe yes`:
DECLINED   requests that were left to the SA
WOULD-HIT  those that the cache could have answered
AGREED     cached paths that were compared with the SA's, and equal
DIFFERED   those that were not""",
)

# By field of `Tally`.
_COLUMNS = {
    "requests": "REQUESTS",
    "cached": "CACHED",
    "failed": "FAILED",
    "queries_sent": "SENT",
    "queries_saved": "SAVED",
}
_OBSERVING_COLUMNS = {
    "declined": "DECLINED",
    "would_hit": "WOULD-HIT",
    "audits_agreed": "AGREED",
    "audits_differed": "DIFFERED",
}


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme usage", **_HELP))
    return subcommands.run(subcommands.parse(parser, argv), _show)


def _show(control: Control, arguments: argparse.Namespace) -> int:
    document = control.ask(Command.USAGE)
    report = read_reply(UsageReport, document)
    if arguments.json:
        for caller in document["callers"]:
            caller["user"] = _user_name(caller["uid"])
        print_json({**document, "summary": summary(report)})
    else:
        print(*usage_lines(report), sep="\n")
    return 0


def usage_lines(report: UsageReport) -> Iterator[str]:
    columns = _COLUMNS
    if any(caller.declined for caller in report.callers):
        columns = {**_COLUMNS, **_OBSERVING_COLUMNS}
    rows = [
        [
            printable(caller.kind),
            printable(caller.name),
            printable(_user_name(caller.uid) or "-"),
            *(f"{getattr(caller, field):,}" for field in columns),
        ]
        for caller in sorted(report.callers, key=_order)
    ]
    if rows:
        yield table(["KIND", "CALLER", "USER", *columns.values()], rows) + "\n"
    if not report.complete:
        yield "Only root sees remote hosts and other users' programs."
    yield summary(report)


def _order(caller: CallerUsage) -> tuple[bool, bool, int, str]:
    return caller.kind == Kind.ACME, caller.kind == Kind.REMOTE, -caller.requests, caller.name


def _user_name(uid: int | None) -> str | None:
    try:
        return None if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def summary(report: UsageReport) -> str:
    """One sentence. It leaves out acme's probes and remote hosts, which make no connection."""
    period = f"in the last {duration(time.time() - report.since)}"
    total = of_this_node(report.totals)
    if not total.requests and not report.serves_kernel:
        return f"No program has asked for a path {period}, and ibacm does not listen to the kernel."
    if not total.requests:
        reason = f"no program or kernel service has asked for a path {period}"
        return f"Nothing on this node uses ibacm: {reason}."
    kinds = {Kind.PROGRAM: "programs", Kind.KERNEL: "the kernel"}
    who = [name for kind, name in kinds.items() if report.totals.get(kind, Tally()).requests]
    outcomes = []
    if total.requests > total.declined:
        outcomes.append(f"saved {counted(total.queries_saved, 'SA query', 'SA queries')}")
    if total.declined:
        when = "is only observing" if report.observing else "while it was observing"
        outcomes.append(f"{when}, its cache would have answered {_share_of_declined(total)}")
    return (
        f"{' and '.join(who).capitalize()} asked for {counted(total.requests, 'path')} {period};"
        f" ibacm {', and '.join(outcomes)}{_verdict(total)}."
    )


def _share_of_declined(total: Tally) -> str:
    return f"{total.would_hit:,} of {total.declined:,} ({total.would_hit / total.declined:.0%})"


def _verdict(total: Tally) -> str:
    audits = total.audits_agreed + total.audits_differed
    if total.audits_differed:
        return f", but the SA disagreed in {total.audits_differed:,} of {counted(audits, 'audit')}"
    return f", and the SA agreed in {audits:,} of {counted(audits, 'audit')}" if audits else ""

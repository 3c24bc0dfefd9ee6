"""The command line of `ib_acme`: run its tasks in its order, and end with its status line."""

from __future__ import annotations

import os
import socket

import libacm
from libacm import operations
from libacm.addresses import printable
from libacm.blocking import run

from .classic.counters import show_counters
from .classic.endpoints import show_endpoints
from .classic.flags import USAGE, Flags, UsageError, parse_flags
from .classic.output import Report
from .classic.resolve import show_paths
from .terminal import complain

FAILED = -1


def main(argv: list[str]) -> int:
    try:
        flags = parse_flags(argv)
    except UsageError as error:
        print(USAGE, flush=True)
        complain(error)
        return 1
    if flags.asks_fleet:
        from .fleet.main import show_fleet

        return show_fleet(flags)

    status = 0
    report = Report(flags.json)
    if flags.asks_daemon:
        for service in flags.services:
            status = _ask(service, flags, report) or status
    if flags.writes_files and not status:
        from .classic.generate import generate

        status = generate(flags.address_file, flags.options_file, flags.folder, flags.verbose)
    if status or flags.verbose or not flags.writes_files:
        report.line(f"return status {status & 0xFFFFFFFF:#x}")
    report.finish()
    return status & 0xFF


def _ask(service: str | None, flags: Flags, report: Report) -> int:
    with libacm.Client(service, flags.call_timeout) as client:
        try:
            report.service = run(client, operations.connect)
        except libacm.AcmError as error:
            return _unreachable(service, error, report)
        tasks = [
            (flags.destinations, show_paths),
            (flags.perf, show_counters),
            (flags.list_endpoints, show_endpoints),
        ]
        worked = [show(client, flags, report) for wanted, show in tasks if wanted]
    return 0 if all(worked) else FAILED


def _unreachable(service: str | None, error: libacm.AcmError, report: Report) -> int:
    """C's status is the errno for a socket path, getaddrinfo's code for a bad name, else -1."""
    tried = error.service if isinstance(error, libacm.ServiceError) else None
    report.service = tried or printable(service or os.environ.get("IBACM_SERVICE", ""))
    cause = error.__cause__
    if isinstance(cause, socket.gaierror):
        reason, status = cause.strerror, cause.errno
    else:
        reason, status = os.strerror(error.errno or 0), error.errno if "/" in report.service else 0
    report.row(report.service, f"unable to contact service: {reason}")
    report.record(error=error)
    return status or FAILED

"""`acme -P`: one daemon's counters, in total or by endpoint."""

from __future__ import annotations

from libacm import AcmError, Client, Counters, operations
from libacm.blocking import run
from libacm.errors import bad_argument
from libacm.reports import COUNTER_TITLES

from ..hosts.operands import read_sources
from .flags import Flags
from .output import Report, reason


def show_counters(client: Client, flags: Flags, report: Report) -> bool:
    try:
        if flags.perf == "s":
            _show(*_of_source(client, flags, report), flags, report)
        elif flags.perf == "all":
            for endpoint in client.endpoints():
                _show(endpoint.number, client.perf(endpoint.number), flags, report)
        else:
            _show(flags.endpoint or None, client.perf(flags.endpoint), flags, report)
    except AcmError as error:
        report.row(f"{report.service}: Failed to query perf data: {reason(error)}")
        report.record(error, counters=None)
        return False
    return True


def _of_source(client: Client, flags: Flags, report: Report) -> tuple[str, Counters]:
    (source,) = read_sources(flags.sources or (), flags.address_format, flags.call_timeout)
    if source.format not in "in":
        report.line(f"Unsupported src_type {ord(source.format)}")
        raise bad_argument("-P s takes a name or an IP address")
    if flags.verbose:
        report.line(f"query_perf_{'ip' if source.format == 'i' else 'name'}: src_addr {source}")
    try:
        address = source.address()
    except ValueError as error:
        if source.format == "i":
            report.line(f"inet_pton error on src address ({source}): 0x0")
        raise bad_argument(error) from None
    try:
        return str(source), run(client, operations.perf, address)
    except AcmError as error:
        report.line(f"ib_acm_query_perf failed: {reason(error)}")
        raise


def _show(endpoint: int | str | None, counters: Counters, flags: Flags, report: Report) -> None:
    if flags.perf == "col":
        report.line(report.service)
        for title, count in zip(COUNTER_TITLES, counters):
            report.line(f"{title} : {count}")
    else:
        report.heading(",".join(["svc", *COUNTER_TITLES]))
        report.row(report.service, *counters)
    report.record(endpoint=endpoint, counters=counters._asdict())

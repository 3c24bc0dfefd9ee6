"""`acme status`: what the daemon serves, and how well."""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Iterator

from ibacm.admin.protocol import Command
from ibacm.admin.schema import (
    AuditCounts,
    EndpointStatus,
    LoggedError,
    LookupTimes,
    PortStatus,
    Status,
)
from libacm.addresses import printable

from .. import subcommands
from ..control import Control
from ..fleet.selection import is_fleet, run_on_fleet
from ..subcommands import counted, describe_source, duration
from ..terminal import Parser, paint, print_json

_HELP = subcommands.described(
    "Show the daemon's listeners, clients, endpoints, hit rate, lookup times and last errors."
    " With -S NODESET, show a row for each of those nodes, asked over their TCP ports.",
    [
        "0  the daemon answers; `acme doctor` judges its health",
        "1  some node of NODESET does not answer",
        subcommands.NO_DAEMON,
    ],
    [
        "acme status",
        "acme status --json | jq .hit_rate",
        "acme status -S 'node[1-128]'",
        "acme status -S 127.61.25.1    # host1 of `ibacm --simulate 4`",
    ],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme status", **_HELP))
    arguments = subcommands.parse(parser, argv)
    if is_fleet(arguments.service):
        from ..fleet.polling import DEFAULT_TIMEOUT
        from ..fleet.status import show_status

        return run_on_fleet(subcommands.parse(parser, argv, DEFAULT_TIMEOUT), show_status)
    return subcommands.run(arguments, _show)


def _show(control: Control, arguments: argparse.Namespace) -> int:
    if arguments.json:
        print_json(control.ask(Command.STATUS))  # with whatever a newer daemon has added
    else:
        status = control.status()
        print(*_daemon(status), *_ports(status), *_errors(status.last_errors), sep="\n")
    return 0


def _field(title: str, text: str) -> str:
    return f"  {printable(title):<11}{printable(text)}"


def _nonzero(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def _daemon(status: Status) -> Iterator[str]:
    name = paint(f"ibacm {printable(status.version)}", "bold")
    made_up = ", " + paint("simulated", "yellow") if status.simulated else ""
    yield f"{name}, PID {status.pid}, up {duration(status.uptime_seconds)}{made_up}"
    if status.observing:
        yield paint("Only observing: jobs and the kernel are declined. See `acme usage`.", "yellow")
    listeners = [
        *status.listeners,
        *["the kernel"] * status.serves_kernel,
        *(f"http://{each}/metrics" for each in status.metrics_listeners),
    ]
    yield _field("listeners", ", ".join(listeners))
    yield _field("options", ", ".join(status.options) or "the defaults")
    yield _field("clients", f"{status.clients:,}")
    counters = status.counters
    yield _field(
        "requests",
        f"{counters.resolve:,}, of which {counters.error:,} failed"
        f" and {counters.no_data:,} found no data",
    )
    hit_rate = "-" if status.hit_rate is None else f"{status.hit_rate:.1%}"
    if status.stale_answers:
        hit_rate += f", with {counted(status.stale_answers, 'stale answer')}"
    yield _field("hit rate", hit_rate)
    yield _field("hit loop", printable(status.hit_loop))
    times = [_times(outcome, each) for outcome, each in status.lookups.items() if each.count]
    for title, text in zip(["lookups", ""], times or ["none"]):
        yield _field(title, text)
    trouble = {"retries": status.retries, "time-outs": status.timeouts, "drops": status.drops}
    for title, counts in trouble.items():
        if any(counts.values()):
            yield _field(title, _nonzero(counts))


def _times(outcome: str, histogram: LookupTimes) -> str:
    count = histogram.count
    mean = _time(histogram.seconds / count)
    for bound, within in zip(histogram.bounds, itertools.accumulate(histogram.buckets)):
        if within >= 0.99 * count:
            return f"{count:,} {outcome}, in {mean} on average, 99% within {_time(bound)}"
    return f"{count:,} {outcome}, in {mean} on average, some over {_time(histogram.bounds[-1])}"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _ports(status: Status) -> Iterator[str]:
    ports = {port.port_name: port for port in status.ports}
    for endpoint in status.endpoints:
        yield from _endpoint(endpoint, ports.get(endpoint.port_name))
    served = {endpoint.port_name for endpoint in status.endpoints}
    idle = [
        f"{port.port_name} {'has no address' if port.active else 'is not active'}"
        for port in status.ports
        if port.port_name not in served
    ]
    idle += [f"{port.port_name} has gone" for port in status.missing_ports]
    idle += [printable(f"{name}: {text}") for name, text in status.device_problems.items()]
    if not served:
        yield "\n" + paint("No endpoint, so nothing resolves. `acme doctor` says why.", "red")
    elif idle:
        yield ""
    yield from idle


def _endpoint(endpoint: EndpointStatus, port: PortStatus | None) -> Iterator[str]:
    uses_umad = bool(port and port.sa_transport == "umad")
    yield "\n" + paint(endpoint.name, "bold")
    sm = f"SM at LID {endpoint.sm_lid}" + ", through umad" * uses_umad
    yield _field("port", f"LID {endpoint.lid}, GID {endpoint.gid}, {sm}")
    if port and port.rate_gbps and port.mtu_bytes:
        subnet = f", subnet {port.subnet}" if port.subnet else ""
        yield _field("link", f"{port.rate_gbps:g} Gb/s, MTU {port.mtu_bytes}{subnet}")
    yield _field("addresses", ", ".join(endpoint.addresses))
    if endpoint.group_problem:
        yield _field("group", "") + paint(printable(endpoint.group_problem), "red")
    elif group := endpoint.group:
        yield _field("group", f"{group.mgid}, MLID {group.mlid:#x}")
    yield _field("entries", _nonzero(endpoint.entries))
    for source in endpoint.sources:
        yield _field(source.kind, describe_source(source))
    if endpoint.audits and endpoint.audits.audits:
        yield _field("audits", describe_audits(endpoint.audits))
    for conflict in endpoint.conflicts:
        text = printable(f"{conflict.address} is also claimed by {conflict.gid}")
        yield _field("conflict", "") + paint(text, "red")


def describe_audits(counts: AuditCounts) -> str:
    text = f"{counts.audits:,}, with {counted(counts.mismatches, 'mismatch', 'mismatches')}"
    if counts.mismatches:
        text += f" (the last {duration(max(0, time.time() - counts.last_mismatch))} ago)"
    if counts.changed_peers:
        text += f"; {counts.changed_peers:,} found that a peer had moved or left"
    return text


def _errors(errors: list[LoggedError]) -> Iterator[str]:
    if errors:
        yield "\n" + paint("Last errors", "bold")
    for error in errors:
        ago = f"{duration(time.time() - error.time)} ago"
        yield _field(ago, error.message)

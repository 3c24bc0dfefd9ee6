"""`acme status -S NODESET`: a row for each node."""

from __future__ import annotations

import argparse
import functools

import trio

from ibacm.admin.node_schema import NodeStatus
from ibacm.admin.schema import to_json
from ibacm.base.usage import of_this_node
from libacm.addresses import printable

from ..classic.output import error_record
from ..remote import Node, is_refused, read_node
from ..subcommands import duration
from ..terminal import complain, paint, print_json, table
from .output import refusal_advice
from .polling import ask_each, reason_for

_HEADER = (
    "HOST",
    "VERSION",
    "UP",
    "PORTS",
    "LID",
    "SM",
    "REQUESTS",
    "FAILED",
    "HITS",
    "PRELOADED",
    "CALLERS",
)
_LEGACY_KEYS = "device", "port", "pkey", "addresses"


def show_status(hosts: list[str], arguments: argparse.Namespace) -> int:
    nodes = trio.run(ask_each, hosts, functools.partial(read_node, timeout=arguments.timeout))
    if arguments.json:
        print_json([_record(node) for node in nodes])
    else:
        print(*_lines(nodes), sep="\n", flush=True)
        if any(is_refused(node.error) for node in nodes):
            complain(refusal_advice(some_answer=any(not node.error for node in nodes)))
    return 1 if any(node.error for node in nodes) else 0


def _hit_rate(node: Node) -> float | None:
    counters = node.status.counters
    return counters.route_cache / counters.resolve if counters.resolve else None


def _record(node: Node) -> dict[str, object]:
    """What a daemon did not report is null."""
    status = to_json(node.status)
    known = {} if node.error else status
    if known and node.is_legacy:
        endpoints = [{key: each[key] for key in _LEGACY_KEYS} for each in status["endpoints"]]
        known = {key: status[key] for key in ("version", "counters")} | {"endpoints": endpoints}
    return {
        "service": node.host,
        **dict.fromkeys(status),
        **known,
        "hit_rate": _hit_rate(node),
        "error": error_record(node.error),
    }


def _lines(nodes: list[Node]) -> list[str]:
    rows = [[printable(str(node.host)), *_cells(node)] for node in nodes]
    header, *lines = table(_HEADER, rows).split("\n")
    width = max(len(_HEADER[0]), *(len(row[0]) for row in rows))
    for index, node in enumerate(nodes):
        if node.error:
            reason = paint(printable(reason_for(node.error)), "red")
            lines[index] = f"{rows[index][0]:<{width}}  {reason}"
    return [header, *lines]


def _cells(node: Node) -> list[str]:
    if node.error:
        return [""] * (len(_HEADER) - 1)
    status, hit_rate = node.status, _hit_rate(node)
    active = [port for port in status.ports if port.active]
    ports = f"{len(active)}/{len(status.ports)} active"
    sources = [each for endpoint in status.endpoints for each in endpoint.sources]
    preloaded = [
        f"{each.kind} {f'{each.rows:,}' if each.loaded else 'missing'}"
        + " (not trusted)" * (each.loaded and not each.trusted)
        for each in sources
    ]
    return [
        status.version,
        "-" if status.uptime_seconds is None else duration(status.uptime_seconds),
        "-" if node.is_legacy else ports if active else paint(ports, "red"),
        ",".join(str(port.lid) for port in active) or "-",
        ",".join("silent" if port.sa_silent else str(port.sm_lid) for port in active) or "-",
        f"{status.counters.resolve:,}",
        f"{status.counters.error:,}",
        "-" if hit_rate is None else f"{hit_rate:.1%}",
        ", ".join(dict.fromkeys(preloaded)) or "-",
        _callers(status),
    ]


def _callers(status: NodeStatus) -> str:
    """The requests of each kind of caller, and what they came to."""
    if not status.usage:
        return "-"
    total = of_this_node(status.usage)
    counts = [f"{kind} {each.requests:,}" for kind, each in status.usage.items() if each.requests]
    outcome = f"{total.queries_saved:,} saved"
    if status.observing:
        outcome = f"observing, {total.would_hit:,} would hit"
    if total.audits_differed:
        outcome += f", {total.audits_differed:,} differed"
    return printable(f"{', '.join(counts) or 'none'}; {outcome}")

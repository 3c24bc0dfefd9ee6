"""Everything that a daemon has to say of itself. `acme status`, `doctor` and metrics read it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from .. import __version__, privileges
from ..config.options import Options
from ..resolve.counters import LATENCY_BOUNDS, Histogram, Stage
from ..resolve.resolver import Resolver
from ..serve.server import Server
from ..topology.endpoint import Endpoint
from ..topology.port import Port
from .entries import TakeTurn, count_entries
from .protocol import Document

_USUAL_DROPS = "malformed", "no shared group", "overload", "unsolicited"


@attrs.frozen
class Reloaded:
    """Options are spelt as in the file, with their new values."""

    files: Sequence[str] = ()
    changed: Sequence[str] = ()
    needs_restart: Sequence[str] = ()
    problems: Sequence[str] = ()


@attrs.frozen
class Subject:
    """A running daemon, as its operators see it. `reload` raises `ConfigError`."""

    resolver: Resolver
    server: Server
    listeners: Sequence[str]
    reload: Callable[[], Awaitable[Reloaded]]
    metrics_listeners: Sequence[str] = ()
    serves_kernel: bool = False
    under_systemd: bool = False
    simulated: bool = False
    started: float = attrs.Factory(trio.current_time)
    start_time: float = attrs.Factory(time.time)


def name_of(listener: socket.socket) -> str:
    address = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return os.fsdecode(address)
    host, port = address[:2]
    return f"[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{host}:{port}"


def changed_options(options: Options, base: Options) -> list[str]:
    names = (field.name for field in attrs.fields(Options))
    return [options.line(name) for name in names if getattr(options, name) != getattr(base, name)]


def introduce(subject: Subject) -> Document:
    return {
        "version": __version__,
        "pid": os.getpid(),
        "simulated": subject.simulated,
        "listeners": list(subject.listeners),
    }


async def report_status(subject: Subject, take_turn: TakeTurn) -> Document:
    resolver = subject.resolver
    counts = {each: await count_entries(each, take_turn) for each in resolver.endpoints}
    # From here on nothing waits, so the figures agree with each other.
    endpoints = [each for each in counts if not each.is_closed]
    context = resolver.context
    counters, statistics = context.totals.read(), context.statistics
    return {
        **introduce(subject),
        "start_time": subject.start_time,
        "uptime_seconds": round(trio.current_time() - subject.started, 3),
        "metrics_listeners": list(subject.metrics_listeners),
        "serves_kernel": subject.serves_kernel,
        "under_systemd": subject.under_systemd,
        "capabilities": privileges.capabilities(),
        "locked_memory_limit": privileges.locked_memory_limit(),
        "options": changed_options(context.options, Options()),
        "clients": subject.server.client_count,
        "device_problems": resolver.devices.problems,
        "ports": [_port(port) for port in resolver.devices.ports],
        "endpoints": [_endpoint(each, counts[each]) for each in endpoints],
        "unserved_addresses": _unserved_addresses(resolver),
        "counters": counters._asdict(),
        "hit_rate": counters.route_cache / counters.resolve if counters.resolve else None,
        "lookups": {"found": _histogram(statistics.found), "failed": _histogram(statistics.failed)},
        "retries": {stage.value: statistics.retries[stage] for stage in Stage},
        "timeouts": {stage.value: statistics.timeouts[stage] for stage in Stage},
        "drops": {**dict.fromkeys(_USUAL_DROPS, 0), **statistics.drops},
        "sa_busy": statistics.sa_busy,
        "stale_answers": statistics.stale_answers,
        "last_errors": [{"time": when, "message": text} for when, text in statistics.last_errors],
    }


def _port(port: Port) -> Document:
    return {
        "device": port.device_name,
        "port": port.number,
        "active": port.state.active,
        "lid": port.state.lid,
        "sm_lid": port.state.sm_lid,
        "sa_transport": port.link.transport,
        "sa_problem": port.link.problem or None,
    }


def locate(endpoint: Endpoint) -> Document:
    place = endpoint.place
    return {"device": place.device_name, "port": place.port, "pkey": place.pkey}


def _endpoint(endpoint: Endpoint, entries: dict[str, int]) -> Document:
    state, group = endpoint.place.state, endpoint.groups.base
    return {
        **locate(endpoint),
        "lid": state.lid,
        "lmc": state.lmc,
        "gid": state.gid,
        "sm_lid": state.sm_lid,
        "addresses": [str(address) for address in endpoint.addresses],
        "group": group and {"mgid": group.mgid, "mlid": group.mlid},
        "group_problem": endpoint.groups.problem or None,
        "joining": not endpoint.groups.tried.is_set(),
        "qkey_refused": endpoint.lookups.asker.forbidden,
        "entries": entries,
        "counters": endpoint.place.tally.read()._asdict(),
    }


def _unserved_addresses(resolver: Resolver) -> list[Document]:
    """Lines of the address file whose device, port or partition is not there."""
    served = {address for endpoint in resolver.endpoints for address in endpoint.addresses}
    return [
        {"address": str(line.address), "device": line.device, "port": line.port, "pkey": line.pkey}
        for line in resolver.context.config.addresses or ()
        if line.address not in served
    ]


def _histogram(histogram: Histogram) -> Document:
    """`buckets` has one more than `bounds`, for the times above them all."""
    return {
        "count": sum(histogram.counts),
        "seconds": histogram.seconds,
        "bounds": list(LATENCY_BOUNDS),
        "buckets": histogram.counts.copy(),
    }

"""Collects a running daemon's status, for `acme status`, `acme doctor` and the metrics."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

import attrs
import trio

from libacm.path import MTU_BYTES, RATE_GBPS

from .. import __version__, privileges
from ..base.counters import LATENCY_BOUNDS, Histogram, Stage
from ..cache.cache import Load
from ..cache.policy import Decision
from ..cache.state import AFTER_EVERY_EVENT, Origin
from ..config.options import Options
from ..resolve.prefetch import TableFetch
from ..serve.server import Server
from ..topology.devices import Devices
from ..topology.endpoint import Endpoint
from ..topology.port import Port
from ..topology.resolver import Resolver
from .entries import TakeTurn, count_entries
from .protocol import Condition, Document
from .schema import (
    HOSTS_FILE,
    ROUTE_FILE,
    TABLE,
    AuditCounts,
    ClientLimits,
    Conflict,
    EndpointId,
    EndpointStatus,
    Group,
    Hello,
    LoggedError,
    LookupTimes,
    MissingPort,
    PortStatus,
    Source,
    Status,
    UnservedAddress,
    UserAtLimit,
)

_NO_ENTRIES = dict.fromkeys(Condition.__members__, 0)
_USUAL_DROPS = "malformed", "no shared group", "overload", "unsolicited"


@attrs.frozen
class Reloaded:
    """Options are spelt as in the file, with their new values."""

    files: Sequence[str] = ()
    changed: Sequence[str] = ()
    needs_restart: Sequence[str] = ()
    problems: Sequence[str] = ()


@attrs.frozen
class ServedDaemon:
    """The daemon that a control socket or a metrics listener serves."""

    resolver: Resolver
    server: Server
    listeners: Sequence[str]
    reload: Callable[[], Awaitable[Reloaded]]  # raises ConfigError
    metrics_listeners: Sequence[str] = ()
    serves_kernel: bool = False
    under_systemd: bool = False
    simulated: bool = False
    restart: Callable[[], Awaitable[Document]] | None = None  # raises Refusal
    restarts: int = 0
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


def hello(daemon: ServedDaemon) -> Hello:
    return Hello(
        version=__version__,
        pid=os.getpid(),
        simulated=daemon.simulated,
        listeners=list(daemon.listeners),
        start_time=daemon.start_time,
        restarts=daemon.restarts,
    )


async def report_status(daemon: ServedDaemon, take_turn: TakeTurn) -> Status:
    resolver = daemon.resolver
    counts = {each: await count_entries(each, take_turn) for each in resolver.endpoints}
    # From here on nothing waits, so the figures agree with each other.
    context = resolver.context
    counters, statistics = context.totals.read(), context.statistics
    return Status(
        **attrs.asdict(hello(daemon)),
        uptime_seconds=round(trio.current_time() - daemon.started, 3),
        metrics_listeners=list(daemon.metrics_listeners),
        serves_kernel=daemon.serves_kernel,
        under_systemd=daemon.under_systemd,
        capabilities=privileges.capabilities(),
        locked_memory_limit=privileges.locked_memory_limit(),
        options=changed_options(context.options, Options()),
        clients=daemon.server.client_count,
        device_problems=resolver.devices.problems,
        ports=port_statuses(resolver.devices),
        missing_ports=missing_ports(resolver.devices),
        endpoints=endpoint_statuses(resolver, counts),
        unserved_addresses=unserved_addresses(resolver),
        counters=counters,
        hit_rate=counters.route_cache / counters.resolve if counters.resolve else None,
        lookups={"found": _times(statistics.found), "failed": _times(statistics.failed)},
        retries={stage.value: statistics.retries[stage] for stage in Stage},
        timeouts={stage.value: statistics.timeouts[stage] for stage in Stage},
        drops={**dict.fromkeys(_USUAL_DROPS, 0), **statistics.drops},
        sa_busy=statistics.sa_busy,
        stale_answers=statistics.stale_answers,
        last_errors=[LoggedError(time=when, message=text) for when, text in statistics.last_errors],
        client_limits=client_limits(daemon.server),
        hit_loop=daemon.server.hits.loop_name,
        observing=context.options.observe,
        usage=context.usage.totals(),
    )


def client_limits(server: Server) -> ClientLimits:
    admission = server.admission
    full = admission.users_at_limit()
    return ClientLimits(
        open_files=admission.open_files,
        clients=admission.most_clients,
        turned_away=admission.turned_away,
        users_at_limit=[UserAtLimit(uid=uid, connections=count) for uid, count in full.items()],
    )


def port_statuses(devices: Devices) -> list[PortStatus]:
    return [_port_status(port, devices) for port in devices.ports]


def missing_ports(devices: Devices) -> list[MissingPort]:
    return [
        MissingPort(device=each.device, port=each.port, subnet=each.subnet)
        for each in devices.history.missing(devices.ports)
    ]


def _port_status(port: Port, devices: Devices) -> PortStatus:
    return PortStatus(
        device=port.device_name,
        port=port.number,
        active=port.state.active,
        lid=port.state.lid,
        sm_lid=port.state.sm_lid,
        sa_transport=port.sa_channel.transport,
        sa_problem=port.sa_channel.problem or None,
        sa_silent=port.sa.is_silent,
        sa_answer_time=port.sa.answer_time,
        sa_timeout_time=port.sa.timeout_time,
        events=port.events,
        rate_gbps=RATE_GBPS.get(port.state.rate) if port.state.active else None,
        mtu_bytes=MTU_BYTES.get(port.state.mtu) if port.state.active else None,
        was_used=devices.history.of(port) is not None,
        subnet=devices.history.subnet_of(port),
        locked_memory_refused=port.sa_channel.locked_memory_refused,
    )


def identify(endpoint: Endpoint) -> EndpointId:
    info = endpoint.info
    return EndpointId(device=info.device_name, port=info.port, pkey=info.pkey)


def endpoint_statuses(
    resolver: Resolver, counts: Mapping[Endpoint, dict[str, int]]
) -> list[EndpointStatus]:
    """An endpoint that is not in `counts` is reported with no entries."""
    found = []
    for port in resolver.devices.ports:
        fetches = {fetch.pkey: fetch for fetch in port.prefetcher.fetches()}
        for each in port.endpoints:
            found.append(
                endpoint_status(each, counts.get(each, _NO_ENTRIES), fetches.get(each.info.pkey))
            )
    return found


def endpoint_status(
    endpoint: Endpoint, entries: dict[str, int], fetch: TableFetch | None = None
) -> EndpointStatus:
    state, group = endpoint.info.state, endpoint.groups.base
    return EndpointStatus(
        **attrs.asdict(identify(endpoint)),
        lid=state.lid,
        lmc=state.lmc,
        gid=state.gid,
        sm_lid=state.sm_lid,
        addresses=[str(address) for address in endpoint.addresses],
        group=Group(mgid=group.mgid, mlid=group.mlid) if group else None,
        group_problem=endpoint.groups.problem or None,
        joining=not endpoint.groups.tried.is_set(),
        qkey_refused=endpoint.qkey_refused,
        locked_memory_refused=endpoint.locked_memory_refused,
        entries=entries,
        counters=endpoint.info.counters.read(),
        sources=_sources(endpoint, fetch),
        audits=AuditCounts(**attrs.asdict(endpoint.auditor.counts)),
        conflicts=[
            Conflict(address=str(address), gid=gid) for address, gid in endpoint.conflicts.items()
        ],
    )


def _sources(endpoint: Endpoint, fetch: TableFetch | None) -> list[Source]:
    options, cache, now = endpoint.info.context.options, endpoint.cache, trio.current_time()
    addresses = cache.addresses
    lines = len(addresses.hosts) - len(addresses.flushed)
    hosts = Load(lines, addresses.loaded, AFTER_EVERY_EVENT, life=addresses.life)
    sources = []
    for kind, origin, load, is_configured in (
        (HOSTS_FILE, Origin.PRELOADED, hosts, options.addr_preload != "none"),
        (ROUTE_FILE, Origin.PRELOADED, cache.route_file, options.route_preload != "none"),
        (TABLE, Origin.TABLE, cache.table, fetch is not None),
    ):
        load, table = load if load and load.rows else None, fetch if kind == TABLE else None
        if load or is_configured:
            decision = cache.decide_load(load, origin, now) if load else Decision.LOOK_UP
            sources.append(
                Source(
                    kind=kind,
                    loaded=bool(load),
                    trusted=decision is Decision.SERVE,
                    sampled=decision is Decision.SERVE_STALE,
                    awaits_sample=decision is Decision.CHECK_THEN_STALE
                    and bool(load and cache.trust.can_sample(origin, load.sequence)),
                    rows=load.rows if load else 0,
                    age_seconds=round(now - load.time, 1) if load else None,
                    problem=table.problem or None if table else None,
                    expired=bool(load and now >= load.time + load.life),
                    next_fetch_seconds=table.due_in if table else None,
                )
            )
    return sources


def unserved_addresses(resolver: Resolver) -> list[UnservedAddress]:
    served = {address for endpoint in resolver.endpoints for address in endpoint.addresses}
    return [
        UnservedAddress(
            address=str(line.address), device=line.device, port=line.port, pkey=line.pkey
        )
        for line in resolver.context.config.addresses or ()
        if line.address not in served
    ]


def _times(histogram: Histogram) -> LookupTimes:
    return LookupTimes(
        count=sum(histogram.counts),
        seconds=histogram.seconds,
        bounds=list(LATENCY_BOUNDS),
        buckets=histogram.counts.copy(),
    )

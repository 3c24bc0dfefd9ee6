"""Node queries: what `acme status -S` and `acme doctor` may read over a client socket.

They come from any machine that reaches the TCP port. So they change nothing, send nothing to the
fabric, and are answered at once with one reply of limited size.
"""

from __future__ import annotations

import json
import math
import time

import attrs
import trio

from libacm import wire
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status

from .. import __version__
from ..cache.keys import Key
from ..fabric.links import read_links
from ..resolve.requests import PathRequest
from ..topology.endpoint import Endpoint
from ..topology.resolver import Resolver
from .node_schema import CacheContents, CachedAddress, NodeStatus, Question
from .schema import to_json
from .status import endpoint_statuses, identify, missing_ports, port_statuses, unserved_addresses

_OPTIONS = "observe", "kernel_requests", "addr_prot", "route_prot", "min_mtu", "min_rate"
_MAX_BODY = wire.MAX_REPLY - wire.HEADER.size
_MAX_ITEMS = 1024  # of each list; fewer if the reply would not fit
# However often it is asked for, the status is collected at most ten times a second.
_REUSE_SECONDS = 0.1


class NodeQueries:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._started = time.monotonic()
        self._collected = -math.inf
        self._status = b""

    def answer(self, request: bytes) -> tuple[Status, bytes]:
        """The status and the body of the reply."""
        question = wire.HEADER.decode(request).data[0]
        if question == Question.CACHE:
            return self._read_cache(wire.entries(request))
        if question != Question.STATUS:
            return Status.EINVAL, b""
        if trio.current_time() >= self._collected + _REUSE_SECONDS:
            self._status, self._collected = _encode_to_fit(self._collect()), trio.current_time()
        return Status.SUCCESS, self._status

    def _collect(self) -> NodeStatus:
        resolver, context = self._resolver, self._resolver.context
        ports = port_statuses(resolver.devices)
        inactive = {port.port_name for port in ports if not port.active}
        return NodeStatus(
            version=__version__,
            uptime_seconds=round(time.monotonic() - self._started, 3),
            counters=context.totals.read(),
            options=[context.options.line(name) for name in _OPTIONS],
            ports=ports,
            missing_ports=missing_ports(resolver.devices),
            links=[each for each in read_links() if each.port_name in inactive] if inactive else [],
            endpoints=endpoint_statuses(resolver, {each: {} for each in resolver.endpoints}),
            unserved_addresses=unserved_addresses(resolver),
            observing=context.options.observe,
            usage=context.usage.totals(),
        )

    def _read_cache(self, entries: list[wire.Entry]) -> tuple[Status, bytes]:
        try:
            sources, destinations = (
                [Address.from_wire(each.type, each.data) for each in entries if each.flags & flag]
                for flag in (wire.SOURCE, wire.DESTINATION)
            )
        except ValueError:
            return Status.EINVAL, b""
        if not destinations or len(sources) > 1:
            return Status.EINVAL, b""
        endpoint = self._endpoint_for(sources[0] if sources else None, destinations[0])
        if endpoint is None:
            return Status.ESRCADDR, b""
        addresses = [_cached(endpoint, each) for each in destinations]
        contents = CacheContents(endpoint=identify(endpoint), addresses=addresses)
        return Status.SUCCESS, _encode(contents)

    def _endpoint_for(self, source: Address | None, destination: Address) -> Endpoint | None:
        resolver = self._resolver
        if source is None and destination.is_ip:
            source = resolver.context.host.source_for(destination)
        elif source is None and not destination.is_port_address:
            return resolver.endpoint_for_name(destination)
        elif source is None:
            gid = Key(destination.key).gid
            path = PathRecord(dgid=Gid(gid)) if gid else PathRecord()
            return resolver.endpoint_for(PathRequest(path))
        return resolver.owner_of(source) if source else None


def _cached(endpoint: Endpoint, destination: Address) -> CachedAddress:
    address, route = endpoint.cache.find(Key(destination.key), trio.current_time())
    row = address or route
    return CachedAddress(
        gid=Gid(row.gid) if row else None,
        address_origin=address.origin.value if address else None,
        route_origin=route.origin.value if route and route.path else None,
    )


def _encode(document: attrs.AttrsInstance) -> bytes:
    return json.dumps(to_json(document), separators=(",", ":")).encode()


def _encode_to_fit(status: NodeStatus) -> bytes:
    body, most = _encode(status), _MAX_ITEMS
    while len(body) > _MAX_BODY:
        endpoints = [
            attrs.evolve(each, addresses=each.addresses[:most], conflicts=each.conflicts[:most])
            for each in status.endpoints[:most]
        ]
        status = attrs.evolve(
            status,
            ports=status.ports[:most],
            missing_ports=status.missing_ports[:most],
            links=status.links[:most],
            endpoints=endpoints,
            unserved_addresses=status.unserved_addresses[:most],
            truncated=True,
        )
        body, most = _encode(status), most // 2
    return body

"""Chooses the endpoint for each request."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from libacm.addresses import NO_GID, Address, AddressType, Gid
from libacm.path import PathRecord
from libacm.wire import Status

from ..base.context import Context
from ..base.counters import Count
from ..cache.keys import Key
from ..fabric.interface import PARTITION_MASK, Fabric, PortState
from ..resolve.requests import AddressRequest, Answer, PathRequest, Reply, Request, is_like_a_jobs
from .devices import Devices
from .endpoint import Endpoint
from .search import Search, in_search_order


class Resolver:
    def __init__(
        self, context: Context, fabric: Fabric, hostname: str, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called whenever a request might now go to another endpoint."""
        self.context = context
        self.devices = Devices(context, fabric, hostname, self._index_addresses)
        self._on_change = on_change
        self._owners: dict[Address, Endpoint] = {}

    @property
    def endpoints(self) -> list[Endpoint]:
        """Endpoint number N is at index N - 1."""
        return self.devices.endpoints

    def resolve(self, request: Request, reply: Reply) -> None:
        self.context.totals.count(Count.RESOLVE)
        if is_ambiguous := self._is_ambiguous_for_a_job(request):
            reply = functools.partial(_for_this_client_only, reply)
        status: int
        if is_ambiguous and request.is_from_job:
            status = Status.ENODATA
        elif isinstance(request, PathRequest):
            status = self._resolve_path(request, reply)
        else:
            status = self._resolve_address(request, reply)
        if status:
            if not (isinstance(request, PathRequest) and request.query_sa):
                self.context.totals.count_reply(status)
            reply(Answer(status))

    def count_refusal(self, status: int) -> None:
        self.context.totals.count(Count.RESOLVE)
        self.context.totals.count_reply(status)

    def owner_of(self, address: Address) -> Endpoint | None:
        if address.is_port_address:
            return self.endpoint_for(PathRequest(_between(address, None)))
        return self._owners.get(address)

    def endpoint_for(self, request: PathRequest) -> Endpoint | None:
        """The endpoint that is asked first."""
        endpoints = self._endpoints_for(request)
        if len(endpoints) > 1:
            return in_search_order(endpoints, endpoints[0].key_for(request.path))[0]
        return next(iter(endpoints), None)

    def endpoint_for_name(self, name: Address) -> Endpoint | None:
        """The endpoint that is asked first, if the request names no source."""
        rails = self.devices.rails
        endpoints = rails.one_for_each_subnet(rails.endpoints)
        return next(iter(in_search_order(endpoints, Key(name.key))), None)

    def _endpoints_for(self, request: PathRequest) -> list[Endpoint]:
        """One endpoint; or, for a GID with no source, one on each subnet."""
        path, rails = request.path, self.devices.rails
        candidates = [
            endpoint
            for endpoint in rails.endpoints
            if request.device_port in (None, (endpoint.info.device_name, endpoint.info.port))
            and _starts_at(endpoint.info.state, path)
            and (not path.pkey or endpoint.info.is_partition(path.pkey))
        ]
        if request.device_port or path.sgid != NO_GID or path.slid:
            return candidates[:1]
        if path.dgid != NO_GID:
            return rails.one_for_each_subnet(candidates)
        # On another subnet the same LID is another machine.
        return [each for each in candidates if rails.is_primary(each) or not path.dlid][:1]

    def _is_ambiguous_for_a_job(self, request: Request) -> bool:
        """True if the right path depends on a service ID or a P_Key that librdmacm leaves out.

        A job that is declined asks the kernel, which gives both.
        """
        if not is_like_a_jobs(request):
            return False
        needs_service_id = self.context.options.route_key == "service_id"
        if isinstance(request, AddressRequest):
            return needs_service_id
        path = request.path
        if needs_service_id and not path.service_id:
            return True
        # `rdma_resolve_route` sends only two GIDs. `ib_acme -f g` also sets `num_paths`.
        if path.sgid == NO_GID or path.pkey or path.num_paths or path.dlid:
            return False
        return any(
            len({pkey & PARTITION_MASK for pkey in endpoint.info.state.pkeys} - {0}) > 1
            for endpoint in self._endpoints_for(request)
        )

    def _index_addresses(self) -> None:
        before = self._owners
        self._owners = {
            address: endpoint
            for endpoint in reversed(self.endpoints)
            for address in endpoint.addresses
        }
        # An address that came to us or left us is no longer where our other endpoints found it.
        for address in before.keys() | self._owners.keys():
            if before.get(address) is not self._owners.get(address):
                for endpoint in self.endpoints:
                    if address not in endpoint.addresses:
                        endpoint.cache.forget_address(address.key)
        self._on_change()

    def _resolve_path(self, request: PathRequest, reply: Reply) -> int:
        if not (request.query_sa or request.path.dlid or request.path.dgid != NO_GID):
            return Status.EDESTADDR
        endpoints = self._endpoints_for(request)
        if not endpoints:
            return Status.ESRCADDR
        key = endpoints[0].key_for(request.path)
        if len(endpoints) == 1 or request.query_sa or request.decline:
            in_search_order(endpoints, key)[0].resolve_path(request, reply)
        else:
            part = attrs.evolve(request, is_search=True)
            Search(
                self.context, endpoints, key, lambda at, to: at.resolve_path(part, to), reply
            ).start()
        return Status.SUCCESS

    def _resolve_name(self, request: AddressRequest, reply: Reply) -> int:
        """A name, with no source."""

        def ask(endpoint: Endpoint, reply: Reply) -> None:
            endpoint.resolve(part, endpoint.info.default_source, reply)

        rails, key = self.devices.rails, Key(request.destination.key)
        endpoints = rails.one_for_each_subnet(rails.endpoints)
        if not endpoints:
            return Status.ESRCADDR
        if not request.destination.data:
            return Status.EDESTADDR
        part = attrs.evolve(
            request, is_search=len(endpoints) > 1 and not (request.recheck or request.decline)
        )
        if part.is_search:
            Search(self.context, endpoints, key, ask, reply).start()
        else:
            first = in_search_order(endpoints, key)[0]
            ask(first, functools.partial(_name_the_source, reply, first.info.default_source))
        return Status.SUCCESS

    def _resolve_address(self, request: AddressRequest, reply: Reply) -> int:
        destination, source = request.destination, request.source
        if source is None and destination.is_port_address:
            return Status.EDESTTYPE
        if source is None and destination.is_ip:
            source = self.context.host.source_for(destination)
            endpoint = self._owners.get(source) if source else None
        elif source is None:
            return self._resolve_name(request, reply)
        else:
            endpoint = self.owner_of(source)
        if endpoint is None:
            return Status.ESRCADDR
        if destination.is_port_address:
            path = _between(source, destination)
            if not path.dlid and path.dgid == NO_GID:
                return Status.EDESTADDR
            endpoint.resolve_path(PathRequest(path, request.nodelay, remote=request.remote), reply)
            return Status.SUCCESS
        if not destination.data:
            return Status.EDESTADDR
        if source is None or source.is_port_address:
            source = endpoint.info.default_source
        if request.source is None:
            reply = functools.partial(_name_the_source, reply, source)
        endpoint.resolve(request, source, reply)
        return Status.SUCCESS


def _name_the_source(reply: Reply, source: Address, answer: Answer) -> None:
    reply(attrs.evolve(answer, chosen_source=source))


def _for_this_client_only(reply: Reply, answer: Answer) -> None:
    """The hit loop ignores transaction IDs, so it would give librdmacm this answer too."""
    reply(attrs.evolve(answer, entry=None))


def _between(source: Address | None, destination: Address | None) -> PathRecord:
    """The path that says the same as LID and GID entries."""
    (sgid, slid), (dgid, dlid) = _gid_and_lid(source), _gid_and_lid(destination)
    return PathRecord(dgid=dgid, sgid=sgid, dlid=dlid, slid=slid)


def _gid_and_lid(address: Address | None) -> tuple[Gid, int]:
    if address and address.type is AddressType.GID:
        return Gid(address.data), 0
    if address and address.type is AddressType.LID:
        return NO_GID, int.from_bytes(address.data, "big")
    return NO_GID, 0


def _starts_at(port: PortState, path: PathRecord) -> bool:
    if path.sgid != NO_GID:
        return path.sgid in port.gids
    if path.slid:
        return port.owns_lid(path.slid)
    if path.dgid == NO_GID:
        return True
    prefix = path.dgid.packed[:8]
    return any(gid.packed[:8] == prefix for gid in port.gids)

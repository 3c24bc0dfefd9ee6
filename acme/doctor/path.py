"""The checks of one path: the destination's address, its route, and that route against the SA's."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

import attrs
import trio

import libacm
from ibacm.admin.node_schema import CachedAddress
from ibacm.admin.schema import EndpointStatus
from ibacm.fabric.interface import PARTITION_MASK
from libacm import PathRecord
from libacm.addresses import Address, AddressType
from libacm.queries import address_query, path_query
from libacm.wire import RECHECK

from ..remote import Node, RemoteDaemon
from . import endpoints
from .endpoints import RECHECK_ALL
from .findings import HERE, PEER, Broken, Finding, note, run_checks, skipped
from .peer import Destination, Explainer, OnOtherSubnet, check_compatible, owns, same_port
from .sa import DENIED, TIMED_OUT, ask_sa, path_between, silent_sa

CHECKS = "address", "route", "cached path"

_OR_RESTART_C = "if it runs the C daemon, drain it and restart that"
_PRELOADED = "preloaded"
_WITHOUT_PEER = _PRELOADED, "neighbour table"  # origins of addresses that no daemon need confirm


@attrs.define
class Pair:
    node: Node
    destination: Destination
    source: Address | None = None
    # Every daemon hears an address request, so most pairs of a large fleet go by the known GID.
    asks_peers: bool = True
    found_gid: str | None = attrs.field(
        default=None, init=False
    )  # where `check_path` got a path to


async def check_path(pair: Pair, explainer: Explainer) -> list[Finding]:
    """A fault is the last."""
    if not pair.node.status.endpoints:
        return [_no_source(pair).finding]

    async def asking_the_daemon(step: Callable[[], Awaitable[Finding]]) -> Finding:
        try:
            return await step()
        except libacm.BadSource:
            raise _no_source(pair) from None
        except libacm.AcmError as error:
            raise Broken(str(error.strerror), "see `acme status`, and try again") from None

    with RemoteDaemon(pair.node.host) as daemon:
        check = _PathCheck(daemon, pair, explainer)
        steps = zip(CHECKS, (check.address, check.route, check.cached_path))
        try:
            findings = await run_checks(
                {name: functools.partial(asking_the_daemon, step) for name, step in steps}
            )
        except OnOtherSubnet as found:
            source = found.endpoint.addresses[0]
            if not (pair.source or pair.destination.addresses[0].is_ip):
                pair.source = Address.of(source)
                return await check_path(pair, explainer)
            cause = (
                f"{PEER} is on the subnet of {found.endpoint.port_name}, but {HERE} asks through"
                f" {check.endpoint.port_name}"
            )
            fix = "start from an address of that port, or correct the IP route"
            return [Broken(cause, fix, "wrong subnet").found_by("route")]
    pair.found_gid = check.path.dgid if check.path else None
    return findings


class _PathCheck:
    def __init__(self, daemon: RemoteDaemon, pair: Pair, explainer: Explainer) -> None:
        self._daemon = daemon
        self._pair = pair
        self._explainer = explainer
        self._timeouts = explainer.timeouts
        self._destination = pair.destination
        self._address = pair.destination.addresses[0]
        self.endpoint = _likely_endpoint(pair)
        self._cached = CachedAddress()
        self._gid = pair.destination.gid
        self.path: PathRecord | None = None

    async def address(self) -> Finding:
        await self._read_cache(choose=True)
        before, address = self._cached, self._address
        if self._destination.endpoint:
            check_compatible(self.endpoint, self._destination.endpoint)
        if address.is_port_address:
            self._gid = str(address) if address.type is AddressType.GID else self._gid or before.gid
            return skipped(f"a {address.type.name} needs no address lookup")
        if self._gid and not (self._pair.asks_peers or self._is_wrong(before.gid)):
            return skipped(f"{address} is at {self._gid}, as its owner reports")

        can_recheck = not self._pair.node.is_legacy and before.address_origin != "local"
        may_be_anywhere = not (self._pair.source or address.is_ip or before.gid)
        resolve = self._search if may_be_anywhere and self._other_subnets() else self._resolve
        try:
            self.path = await resolve(RECHECK * can_recheck)
        except (*TIMED_OUT, *DENIED) as error:
            return await self._without_answer(error)
        self._follow(self.path)
        await self._read_cache()
        self._check_owner(before, self.path.dgid)
        self._gid = self.path.dgid
        origin = self._cached.address_origin
        return Finding(f"{address} is at {self._gid}" + (f" ({origin})" if origin else ""))

    async def _without_answer(self, error: libacm.AcmError) -> Finding:
        address, cached = self._address, self._cached
        self._gid = self._gid or cached.gid
        if not (cached.gid or endpoints.uses_multicast(self._pair.node.status)):
            raise Broken(
                f"{HERE} has addr_prot none, and {address} is in neither its hosts file nor its"
                " neighbour table",
                "add it to the hosts file (`acme hosts` prints one) and `acme reload`",
            )
        if isinstance(error, DENIED):  # by the SA, so the fault is the route's
            return Finding(f"{address} is at {self._gid or 'a known port'}")
        if cached.address_origin in _WITHOUT_PEER:
            origin = cached.address_origin
            return note(f"{address} is at {cached.gid} ({origin}); no ibacm confirms it")
        raise await self._explain(is_silent=True)

    def _check_owner(self, before: CachedAddress, gid: str) -> None:
        address = self._address
        if before.gid and not same_port(before.gid, gid):
            fix = f"that is corrected now; for other nodes, `acme doctor -S NODESET {address}`"
            if before.address_origin == _PRELOADED:
                fix = "correct the hosts file (`acme hosts` prints one) and `acme reload`"
            cause = f"{address} has moved to {gid}, but {HERE} still had it at {before.gid}"
            raise Broken(cause, fix, "address moved")
        if self._is_wrong(gid):
            raise Broken(
                f"{address} is at {self._gid}, but {HERE} has it at {gid}",
                f"correct the hosts file, if it has one, and `acme cache flush {address}` there;"
                f" {_OR_RESTART_C}",
                "address moved",
            )

    async def route(self) -> Finding:
        try:
            self.path = path = self.path or await self._resolve_known()
        except TIMED_OUT:
            raise silent_sa(self.endpoint) from None
        except DENIED:
            raise await self._explain(is_silent=False) from None
        self._follow(path)
        if not self._cached.route_origin:
            await self._read_cache(of=Address.of(path.dgid))
        origin = self._cached.route_origin
        has_rails = len({each.port_name for each in self._pair.node.status.endpoints}) > 1
        return Finding(
            f"from {self.endpoint.port_name} to " * has_rails
            + f"LID {path.dlid}, P_Key {path.pkey:#06x}, SL {path.sl}, MTU {path.mtu_bytes},"
            + f" {path.rate_gbps} Gb/s"
            + f" ({origin})" * bool(origin)
        )

    async def cached_path(self) -> Finding:
        cached, origin = self.path, self._cached.route_origin
        assert cached
        if cached.dgid == cached.sgid:
            return skipped("a path to this node comes from its own port")
        self._gid = cached.dgid
        endpoint = attrs.evolve(self.endpoint, gid=cached.sgid, pkey=cached.pkey)
        # Our daemon corrects its cache by the SA's answer, and drops a path that the SA denies.
        current = await ask_sa(self._daemon, endpoint, cached.dgid, self._timeouts.sa)
        if current is None:
            raise await self._explain(is_silent=False)
        found = differences(cached, current, endpoint.lmc, from_group=origin == "group")
        if not found:
            return Finding("agrees with the SA's")
        cause = f"the cached path to {PEER} has {', and '.join(found)}"
        raise Broken(cause, self._fix_for_wrong_path(origin), "wrong path")

    def _fix_for_wrong_path(self, origin: str | None) -> str:
        if origin == _PRELOADED:
            return "renew the route file (route_data_file) from the SM and `acme reload`"
        if self.endpoint.audits:
            return f"that path is corrected now, but others may be wrong too: {RECHECK_ALL}"
        # A daemon before 0.3.0 cannot check its routes again, only forget them with its hosts file.
        fix = "other paths may be wrong too, so `acme cache flush` and then `acme reload` there"
        return f"{fix}; {_OR_RESTART_C}" if self._pair.node.is_legacy else fix

    def _follow(self, path: PathRecord) -> None:
        """With no source, the daemon chooses the port, and may have tried several."""
        for each in self._pair.node.status.endpoints:
            if same_port(each.gid, path.sgid) and not (each.pkey ^ path.pkey) & PARTITION_MASK:
                self.endpoint = each

    async def _resolve(self, flags: int = 0) -> PathRecord:
        query = address_query(self._address, self._pair.source, flags)
        return await self._daemon.resolve(query, self._timeouts.lookup)

    async def _search(self, flags: int) -> PathRecord:
        """Ask on all subnets at once, since the daemon asks on only one when it is to recheck."""
        paths: list[PathRecord] = []
        errors: dict[str, libacm.AcmError] = {}

        async def ask(endpoint: EndpointStatus) -> None:
            query = address_query(self._address, Address.of(endpoint.addresses[0]), flags)
            try:
                with RemoteDaemon(self._pair.node.host) as daemon:
                    paths.append(await daemon.resolve(query, self._timeouts.lookup))
                nursery.cancel_scope.cancel()
            except libacm.AcmError as error:
                errors[endpoint.name] = error

        async with trio.open_nursery() as nursery:
            for each in self.endpoint, *self._other_subnets():
                if each.addresses:
                    nursery.start_soon(ask, each)
        if paths:
            return paths[0]
        raise errors.get(self.endpoint.name) or next(iter(errors.values()))

    async def _resolve_known(self) -> PathRecord:
        """Without multicast: by the GID that the owner reports, or by an address that is cached."""
        if self._destination.gid and not self._cached.gid:
            query = path_query(path_between(self.endpoint, self._destination.gid), 0)
            return await self._daemon.resolve(query, self._timeouts.lookup)
        return await self._resolve()

    async def _read_cache(self, *, choose: bool = False, of: Address | None = None) -> None:
        """With `choose`, turn to any of the destination's addresses that is cached wrongly."""
        if self._pair.node.is_legacy:
            return
        addresses = self._destination.addresses if choose else (of or self._address,)
        source = self._pair.source
        if self.path and not source:
            source = next(map(Address.of, self.endpoint.addresses), None)
        contents = await self._daemon.cached(source, addresses, self._timeouts.sa)
        found = list(zip(addresses, contents.addresses))
        address, self._cached = max(found, key=lambda each: self._is_wrong(each[1].gid))
        if choose:
            self._address = address
            matching = [
                e for e in self._pair.node.status.endpoints if e.name == contents.endpoint.name
            ]
            self.endpoint = next(iter(matching), self.endpoint)

    def _is_wrong(self, gid: str | None) -> bool:
        """Whether the destination is known to be at another port, of another node."""
        peer, known = self._destination.peer, self._destination.gid
        ports = [known, *(each.gid for each in peer.status.endpoints)] if peer else [known]
        return bool(gid and known and not any(same_port(gid, each) for each in ports if each))

    async def _explain(self, *, is_silent: bool) -> Broken:
        destination = attrs.evolve(self._destination, addresses=(self._address,))
        return await self._explainer.explain(
            self._daemon,
            self.endpoint,
            destination,
            self._gid,
            is_silent=is_silent,
            other_subnets=self._other_subnets(),
        )

    def _other_subnets(self) -> list[EndpointStatus]:
        """An endpoint in our partition on each subnet that is, or may be, another than ours."""
        node, ours = self._pair.node, self.endpoint
        by_subnet = {
            node.subnets.get(each.port_name, each.port_name): each
            for each in node.status.endpoints
            if each.addresses and endpoints.partition_of(each) == endpoints.partition_of(ours)
        }
        by_subnet.pop(node.subnets.get(ours.port_name, ours.port_name), None)
        return list(by_subnet.values())


def _likely_endpoint(pair: Pair) -> EndpointStatus:
    """The source's, or else the default partition's."""
    return max(
        pair.node.status.endpoints,
        key=lambda each: (bool(pair.source and owns(each, pair.source)), each.pkey & 0x7FFF),
    )


def _no_source(pair: Pair) -> Broken:
    wanted = pair.source or f"an address in the subnet of {PEER}"
    return Broken(
        f"the daemon lacks {wanted}",
        "give the IPoIB interface that address, or add it to the address file and `acme reload`",
        check="source",
    )


def differences(cached: PathRecord, current: PathRecord, lmc: int, from_group: bool) -> list[str]:
    """Only harmful ones. A path may be slower than it need be, as a group's always is."""
    found = []
    if cached.dlid >> lmc != current.dlid >> lmc:
        found.append(("LID", cached.dlid, current.dlid))
    elif cached.dlid == current.dlid and cached.sl != current.sl and not from_group:
        found.append(("SL", cached.sl, current.sl))
    if cached.mtu > current.mtu:
        found.append(("MTU", cached.mtu_bytes or 0, current.mtu_bytes or 0))
    texts = [f"{name} {ours} where the SA says {theirs}" for name, ours, theirs in found]
    if current.rate_gbps and (cached.rate_gbps or 0) > current.rate_gbps:
        texts.append(f"{cached.rate_gbps} Gb/s where the SA says {current.rate_gbps}")
    return texts

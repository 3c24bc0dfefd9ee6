"""The part of the configuration that a cache obeys."""

from __future__ import annotations

import attrs

from ..config.options import Options
from .state import NEVER, Origin, lifetime


@attrs.frozen(kw_only=True)
class Settings:
    """Times are in seconds."""

    address_life: float
    route_life: float
    failure_life: float
    audit_interval: float
    serve_stale: bool
    asks_peers: bool
    has_group_routes: bool
    has_route_file: bool
    keeps_service_ids: bool

    @classmethod
    def of(cls, options: Options, *, asks_peers: bool) -> Settings:
        return cls(
            address_life=lifetime(options.addr_timeout),
            route_life=lifetime(options.route_timeout),
            failure_life=options.negative_timeout,
            audit_interval=options.route_audit or NEVER,
            serve_stale=options.serve_stale,
            asks_peers=asks_peers,
            has_group_routes=asks_peers and options.route_prot == "acm",
            has_route_file=options.route_preload != "none",
            keeps_service_ids=options.route_key == "service_id",
        )

    @property
    def hosts_life(self) -> float:
        """With no peers to ask, a line of the hosts file that expired could never be renewed."""
        return self.address_life if self.asks_peers else NEVER

    def life_of_route(self, origin: Origin) -> float:
        """As in C, a single answer of the SA lasts no longer than an address."""
        return min(self.route_life, self.address_life) if origin is Origin.SA else self.route_life

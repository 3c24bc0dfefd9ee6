"""The replies to node queries, which anyone who reaches the TCP port may read.

A request's `data[0]` is a `Question`. The reply's body is JSON, and follows the rules of `schema`.
Keep process IDs, users, file names and log messages out of it.
"""

import enum
from typing import Optional

import attrs

from libacm.wire import Counters

from ..base.usage import Tally
from ..fabric.links import Link
from .schema import EndpointId, EndpointStatus, MissingPort, PortStatus, UnservedAddress


class Question(enum.IntEnum):
    STATUS = 0
    CACHE = 1  # with the entries of a resolve request, but several destinations are allowed


@attrs.frozen(kw_only=True)
class NodeStatus:
    version: str
    counters: Counters
    endpoints: list[EndpointStatus]  # without counts of their entries
    uptime_seconds: Optional[float] = None
    options: list[str] = attrs.Factory(list)  # those that concern peers, as lines of the file
    ports: list[PortStatus] = attrs.Factory(list)
    missing_ports: list[MissingPort] = attrs.Factory(list)
    links: list[Link] = attrs.Factory(list)  # of the ports that are not active
    unserved_addresses: list[UnservedAddress] = attrs.Factory(list)
    truncated: bool = False  # some list was too long for one reply
    observing: bool = False  # jobs and the kernel are declined
    usage: dict[str, Tally] = attrs.Factory(dict)  # by kind of caller


@attrs.frozen(kw_only=True)
class CachedAddress:
    """Origins are named as in `acme cache list`."""

    gid: Optional[str] = None
    address_origin: Optional[str] = None
    route_origin: Optional[str] = None


@attrs.frozen(kw_only=True)
class CacheContents:
    endpoint: EndpointId  # the one that would resolve the first destination
    addresses: list[CachedAddress]  # one for each destination

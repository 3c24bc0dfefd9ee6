"""What clients and the kernel ask of the resolver, and what it answers."""

from __future__ import annotations

from typing import Callable, Protocol, Union

import attrs

from libacm.addresses import Address
from libacm.path import PathRecord

from ..cache.answers import CachedPath


@attrs.frozen
class AddressRequest:
    destination: Address
    source: Address | None = None
    nodelay: bool = False
    remote: bool = False  # from another machine, so held to a smaller share
    recheck: bool = False  # ask the peers whatever the cache holds


@attrs.frozen
class PathRequest:
    path: PathRecord
    nodelay: bool = False
    query_sa: bool = False
    remote: bool = False
    device_port: tuple[str, int] | None = None  # the kernel names the port that it means


Request = Union[AddressRequest, PathRequest]


@attrs.frozen
class Answer:
    status: int
    path: bytes = b""  # the 64-byte record, on success
    chosen_source: Address | None = None  # if the request named none
    cached: CachedPath | None = None  # the answer to the same request, while it is good


Reply = Callable[[Answer], None]


class Resolves(Protocol):
    def resolve(self, request: Request, reply: Reply) -> None:
        """Count the request and call `reply` exactly once, now or later. It must not raise."""

    def count_refusal(self, status: int) -> None:
        """Count a resolve request that was answered with `status` before it got here."""

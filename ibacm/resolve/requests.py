"""What clients and the kernel ask of the resolver, and what it answers."""

from __future__ import annotations

from typing import Callable, Protocol, Union

import attrs

from libacm.addresses import Address
from libacm.path import PathRecord

from ..cache.cache import Cache
from ..cache.keys import Key
from ..cache.policy import Caller
from .declined import Declined


@attrs.frozen
class AddressRequest:
    destination: Address
    source: Address | None = None
    nodelay: bool = False
    remote: bool = False  # from another machine, so held to a smaller share
    recheck: bool = False  # ask the peers whatever the cache holds
    caller: Caller = Caller.CLIENT
    is_search: bool = False  # other subnets are asked too, so a failure here is not the answer
    is_from_job: bool = False  # through librdmacm, which asks the kernel after any error
    decline: bool = False  # refuse it at once, with `Answer.declined`


@attrs.frozen
class PathRequest:
    path: PathRecord
    nodelay: bool = False
    query_sa: bool = False
    remote: bool = False
    device_port: tuple[str, int] | None = None  # the kernel names the port that it means
    caller: Caller = Caller.CLIENT
    is_search: bool = False  # other subnets are asked too, so a failure here is not the answer
    is_from_job: bool = False  # through librdmacm, which asks the kernel after any error
    decline: bool = False  # refuse it at once, with `Answer.declined`


Request = Union[AddressRequest, PathRequest]


def is_like_a_jobs(request: Request) -> bool:
    """True if librdmacm could have sent it. That asks only by IP address or by path."""
    if request.remote or request.caller is Caller.KERNEL:
        return False
    if isinstance(request, AddressRequest):
        return request.destination.is_ip and not request.recheck
    return not request.query_sa


@attrs.frozen
class Answer:
    status: int
    path: bytes = b""  # the 64-byte record, on success
    chosen_source: Address | None = None  # if the request named none
    entry: tuple[Cache, Key] | None = None  # where the same request would find its path again
    is_hit: bool = False  # the path came from the cache, with no query for it
    queries: int = 0  # sent to the SA for this request
    declined: Declined | None = None  # if the request said `decline`, and fits an endpoint


Reply = Callable[[Answer], None]


class Resolves(Protocol):
    def resolve(self, request: Request, reply: Reply) -> None:
        """Count the request and call `reply` exactly once, now or later. It must not raise."""

    def count_refusal(self, status: int) -> None:
        """Count a resolve request that was answered with `status` before it got here."""

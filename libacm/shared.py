"""The process's shared client, and the C library's names for ported code.

Where C returns 0 and fills in a pointer, these return the value; where it returns -1, they raise.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable

from . import operations, wire
from .addresses import Address
from .blocking import Client, connect, run
from .errors import AcmError, bad_argument
from .path import PathRecord
from .queries import AnyAddress, address_query, path_query, to_address
from .reports import COUNTER_TITLES, Endpoint
from .services import ServiceName
from .wire import Counters

ACM_FLAGS_NODELAY = wire.NODELAY
ACM_FLAGS_QUERY_SA = wire.QUERY_SA

_client = Client()


def resolve(
    destination: AnyAddress | PathRecord, source: AnyAddress | None = None, nodelay: bool = False
) -> PathRecord:
    """`Client.resolve` on the process's shared connection."""
    return _client.resolve(destination, source, nodelay)


def resolve_many(
    destinations: Iterable[AnyAddress | PathRecord],
    source: AnyAddress | None = None,
    nodelay: bool = False,
    *,
    progress: Callable[[], object] | None = None,
) -> list[PathRecord | AcmError]:
    """`Client.resolve_many` on the process's shared connection."""
    return _client.resolve_many(destinations, source, nodelay, progress=progress)


def ib_acm_connect(dest: ServiceName = None) -> None:
    """Point the shared connection at a service. Without this call it finds the local daemon."""
    _share(connect(dest))


def ib_acm_disconnect() -> None:
    _share(Client())


def _share(client: Client) -> None:
    global _client
    previous, _client = _client, client
    previous.close()


atexit.register(ib_acm_disconnect)


def ib_acm_resolve_name(src: str | None, dest: str, flags: int = 0) -> list[PathRecord]:
    """Both are sent as names, even if they look like IP addresses."""
    return _resolve_as(_name, src, dest, flags)


def ib_acm_resolve_ip(src: AnyAddress | None, dest: AnyAddress, flags: int = 0) -> list[PathRecord]:
    return _resolve_as(_ip_address, src, dest, flags)


def ib_acm_resolve_path(path: PathRecord, flags: int = 0) -> PathRecord:
    return run(_client, operations.resolve, path_query(path, _checked(flags)))


def ib_acm_query_perf(index: int = 0) -> Counters:
    return _client.perf(index)


def ib_acm_query_perf_ep_addr(src: AnyAddress) -> Counters:
    return run(_client, operations.perf, to_address(src))


def ib_acm_enum_ep(index: int, port: int = 0) -> Endpoint:
    """Endpoint `index`, counted from 1 within `port`, or over all ports if that is 0."""
    return run(_client, operations.endpoint, index, port)


def ib_acm_cntr_name(index: int) -> str:
    return dict(enumerate(COUNTER_TITLES)).get(index, "Unknown")


def _resolve_as(
    convert: Callable[[object], Address], source: object, destination: object, flags: int
) -> list[PathRecord]:
    source_address = None if source is None else convert(source)
    query = address_query(convert(destination), source_address, _checked(flags))
    return [run(_client, operations.resolve, query)]


def _checked(flags: int) -> int:
    if not isinstance(flags, int) or flags & ~(ACM_FLAGS_NODELAY | ACM_FLAGS_QUERY_SA):
        raise bad_argument(f"the flags are ACM_FLAGS_NODELAY and ACM_FLAGS_QUERY_SA, not {flags!r}")
    return flags


def _name(value: object) -> Address:
    if not isinstance(value, str):
        raise bad_argument(f"a name is text, not {value!r}")
    try:
        return Address.name(value)
    except ValueError as error:
        raise bad_argument(error) from None


def _ip_address(value: object) -> Address:
    """Also takes a socket address, which is Python's `struct sockaddr`."""
    address = to_address(value[0] if isinstance(value, tuple) and value else value)
    if not address.is_ip:
        raise bad_argument(f"{value!r} is not an IP address; try ib_acm_resolve_name")
    return address

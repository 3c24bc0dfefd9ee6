"""Resolve InfiniBand paths through an ibacm daemon.

    path = libacm.resolve("host2")

The names below and `libacm.aio` are the public interface; the other modules are internal.
"""

import importlib
from typing import TYPE_CHECKING

from .addresses import Gid, Lid
from .blocking import Client, connect
from .errors import (
    AcmError,
    BadDestination,
    BadSource,
    ConnectionLost,
    InvalidRequest,
    NoPath,
    NotConnected,
    Overloaded,
    ProtocolError,
    ResolveTimeout,
    ServiceError,
    ServiceTimeout,
    ServiceUnavailable,
)
from .path import PathRecord
from .reports import Endpoint
from .shared import (
    ACM_FLAGS_NODELAY,
    ACM_FLAGS_QUERY_SA,
    ib_acm_cntr_name,
    ib_acm_connect,
    ib_acm_disconnect,
    ib_acm_enum_ep,
    ib_acm_query_perf,
    ib_acm_query_perf_ep_addr,
    ib_acm_resolve_ip,
    ib_acm_resolve_name,
    ib_acm_resolve_path,
    resolve,
    resolve_many,
)
from .wire import Counters

__all__ = [
    "ACM_FLAGS_NODELAY",
    "ACM_FLAGS_QUERY_SA",
    "AcmError",
    "BadDestination",
    "BadSource",
    "Client",
    "ConnectionLost",
    "Counters",
    "Endpoint",
    "Gid",
    "InvalidRequest",
    "Lid",
    "NoPath",
    "NotConnected",
    "Overloaded",
    "PathRecord",
    "ProtocolError",
    "ResolveTimeout",
    "ServiceError",
    "ServiceTimeout",
    "ServiceUnavailable",
    "connect",
    "ib_acm_cntr_name",
    "ib_acm_connect",
    "ib_acm_disconnect",
    "ib_acm_enum_ep",
    "ib_acm_query_perf",
    "ib_acm_query_perf_ep_addr",
    "ib_acm_resolve_ip",
    "ib_acm_resolve_name",
    "ib_acm_resolve_path",
    "resolve",
    "resolve_many",
]

if TYPE_CHECKING:
    from . import aio as aio
else:

    def __getattr__(name: str) -> object:
        # Only those who use `libacm.aio` pay for importing anyio.
        if name == "aio":
            return importlib.import_module(".aio", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

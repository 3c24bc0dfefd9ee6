"""The daemon's status and other replies, as types. A field's name is its JSON key.

A fleet runs mixed versions. So a field never changes its type, a reader ignores the keys that it
does not know, and a field added since 0.1.0 has a default, which stands for "not reported".
"""

# The annotations are read at run time, where Python 3.9 has no `X | None`.

import functools
import typing
from typing import Any, Optional, TypeVar, Union

import attrs

from libacm.addresses import printable
from libacm.wire import Counters

from ..base.usage import Tally
from .protocol import Document

T = TypeVar("T")

HOSTS_FILE, ROUTE_FILE, TABLE = "hosts file", "route file", "table"


@attrs.frozen(kw_only=True)
class PortId:
    device: str
    port: int

    @property
    def port_name(self) -> str:
        return f"{printable(self.device)} port {self.port}"


@attrs.frozen(kw_only=True)
class EndpointId(PortId):
    pkey: int

    @property
    def name(self) -> str:
        """As in the daemon's log."""
        return f"{self.port_name} P_Key {self.pkey:#06x}"


@attrs.frozen(kw_only=True)
class PortStatus(PortId):
    active: bool
    lid: int
    sm_lid: int
    sa_transport: str
    sa_problem: Optional[str]  # why the port has no channel to the SA
    sa_silent: Optional[bool] = None  # the SA has stopped answering this port
    sa_answer_time: Optional[float] = None  # of its last answer, in Unix time; 0 for never
    sa_timeout_time: Optional[float] = None  # likewise, of the last query that timed out
    events: Optional[int] = None
    rate_gbps: Optional[float] = None  # of the link, while the port is active
    mtu_bytes: Optional[int] = None  # likewise
    was_used: Optional[bool] = None  # it has been active since the last cold start
    # The port GUID of the master SM, or of the last that the port had. A node with one active
    # port does not ask for it.
    subnet: Optional[str] = None
    locked_memory_refused: bool = False  # the cause of `sa_problem` is the limit on locked memory

    @property
    def rate_bytes(self) -> Optional[float]:
        """A second, the unit of Prometheus."""
        return self.rate_gbps and self.rate_gbps * 1e9 / 8


@attrs.frozen(kw_only=True)
class MissingPort(PortId):
    """A port that has been active, and whose adapter has gone or cannot be opened."""

    subnet: Optional[str] = None


@attrs.frozen(kw_only=True)
class Group:
    mgid: str
    mlid: int


@attrs.frozen(kw_only=True)
class Source:
    """A preload file or a fetched table that an endpoint has, or is configured to have."""

    kind: str  # HOSTS_FILE, ROUTE_FILE or TABLE
    loaded: bool
    trusted: bool  # its rows are served without a check
    rows: int
    age_seconds: Optional[float]
    problem: Optional[str] = None  # why the last fetch of a table failed
    expired: bool = False  # its rows have outlived `route_timeout` or `addr_timeout`
    next_fetch_seconds: Optional[float] = None  # 0 while a table is being fetched
    sampled: bool = False  # not trusted, but served to clients as stale since a sample agreed
    awaits_sample: bool = False  # it will be `sampled` if the first routes that are used agree


@attrs.frozen(kw_only=True)
class AuditCounts:
    """Comparisons of a cached route with the SA's, by `route_audit`, `acme -v` or the doctor."""

    audits: int
    mismatches: int  # each has put the endpoint's routes in doubt, unless they were already
    changed_peers: int  # only that one port had moved or left
    last_mismatch: float  # in Unix time; 0 for never


@attrs.frozen(kw_only=True)
class Conflict:
    """An address of ours that the port with this GID claims too."""

    address: str
    gid: str


@attrs.frozen(kw_only=True)
class EndpointStatus(EndpointId):
    lid: int
    lmc: int
    gid: str
    sm_lid: int
    addresses: list[str]
    group: Optional[Group]
    group_problem: Optional[str]
    joining: bool
    qkey_refused: bool
    entries: dict[str, int]  # by the name of their `Condition`
    counters: Counters
    sources: list[Source] = attrs.Factory(list)
    conflicts: list[Conflict] = attrs.Factory(list)
    audits: Optional[AuditCounts] = None
    locked_memory_refused: bool = False  # it has no queue pair, for the limit on locked memory


@attrs.frozen(kw_only=True)
class UnservedAddress(PortId):
    """A line of the address file whose device, port or partition is absent."""

    address: str
    pkey: Optional[int]


@attrs.frozen(kw_only=True)
class LookupTimes:
    count: int
    seconds: float
    bounds: list[float]
    buckets: list[int]  # one more than `bounds`, for the times above them all


@attrs.frozen(kw_only=True)
class LoggedError:
    time: float
    message: str


@attrs.frozen(kw_only=True)
class UserAtLimit:
    uid: Optional[int]  # None if the kernel does not say
    connections: int


@attrs.frozen(kw_only=True)
class ClientLimits:
    open_files: int
    clients: int  # the most that are served at once
    turned_away: int  # connections closed because their user had a full share
    users_at_limit: list[UserAtLimit]


@attrs.frozen(kw_only=True)
class Hello:
    """The part of the status that costs nothing to report."""

    version: str
    pid: int
    simulated: bool
    listeners: list[str]
    start_time: float = 0.0  # 0.1.0 has it only in the status
    restarts: Optional[int] = None  # hand-overs to a new process since the last cold start


@attrs.frozen(kw_only=True)
class Status(Hello):
    uptime_seconds: float
    metrics_listeners: list[str]
    serves_kernel: bool
    under_systemd: bool
    capabilities: list[str]
    locked_memory_limit: Optional[int]
    options: list[str]  # those not at their defaults, as lines of the options file
    clients: int
    device_problems: dict[str, str]
    ports: list[PortStatus]
    endpoints: list[EndpointStatus]
    unserved_addresses: list[UnservedAddress]
    counters: Counters
    hit_rate: Optional[float]
    lookups: dict[str, LookupTimes]  # by outcome
    retries: dict[str, int]  # by stage
    timeouts: dict[str, int]  # by stage
    drops: dict[str, int]  # by reason
    sa_busy: int
    stale_answers: int
    last_errors: list[LoggedError]
    client_limits: Optional[ClientLimits] = None
    observing: bool = False  # jobs and the kernel are declined
    usage: dict[str, Tally] = attrs.Factory(dict)  # by kind of caller
    missing_ports: list[MissingPort] = attrs.Factory(list)
    hit_loop: str = "python"  # or "compiled"


@attrs.frozen(kw_only=True)
class Adapter:
    """One port of an adapter on the subnet."""

    gid: str
    lid: int
    port: int
    description: str  # whatever that node's root wrote, with control characters escaped
    node_guid: Optional[str] = None
    port_count: Optional[int] = None  # of its adapter
    listed_by: Optional[str] = None  # the GID of a port of ours; the same for all on one subnet


@attrs.frozen(kw_only=True)
class FetchedTable(EndpointId):
    rows: int
    error: Optional[str]


def to_json(value: attrs.AttrsInstance) -> Document:
    def counters_by_name(_instance: object, _field: object, member: object) -> object:
        return member._asdict() if isinstance(member, Counters) else member

    return attrs.asdict(value, value_serializer=counters_by_name)


def from_json(cls: type[T], document: object) -> T:
    """Raises ValueError, naming the key, if a value is missing or of the wrong type."""
    return typing.cast(T, _read(cls, document, cls.__name__))


_fields_of = functools.cache(typing.get_type_hints)


def _read(kind: Any, value: object, key: str) -> Any:
    container, members = typing.get_origin(kind), typing.get_args(kind)
    if container is Union:
        return None if value is None else _read(members[0], value, key)
    if container is list and isinstance(value, list):
        return [_read(members[0], each, key) for each in value]
    if container is dict and isinstance(value, dict):
        return {name: _read(members[1], each, key) for name, each in value.items()}
    if kind in (int, float) and isinstance(value, (int, kind)):
        if abs(value) < 2**64:  # not NaN either, which Python's JSON allows
            return value
    elif type(value) is kind:
        return value
    elif isinstance(value, dict) and (attrs.has(kind) or kind is Counters):
        fields = {
            name: _read(member, value[name], f"{key}.{name}")
            for name, member in _fields_of(kind).items()
            if name in value
        }
        try:
            return kind(**fields)
        except TypeError:
            raise ValueError(f"{key} lacks a key") from None
    raise ValueError(f"{key} has a value of the wrong type")

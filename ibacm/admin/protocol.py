"""What passes over the control socket. It is private to `acme` and the daemon. No I/O.

A connection carries one request, a line of words:

    VERSION HOST COMMAND [ADDRESS...]

HOST is `-`, or the address of a simulated host. An ADDRESS is an `Address.key` in hex. The reply is
lines of JSON: any number of `{"entries": [...]}`, then `{"result": {...}}` or
`{"error": CODE, "message": TEXT}`. The first word and the error stay as they are in every version.
"""

from __future__ import annotations

import enum
import ipaddress
from typing import Any, NamedTuple

from libacm.addresses import ADDRESS_SIZE, Address

VERSION = 1
CONTROL_SOCKET = "ibacm-control.sock"  # in the folder of the client socket
THE_DAEMON = "-"
MAX_ADDRESSES = 400
MAX_REQUEST = 65_536

SIMULATED_NETWORK = ipaddress.IPv4Network("127.61.0.0/16")

Document = dict[str, Any]


class Command(enum.Enum):
    HELLO = "hello"
    STATUS = "status"
    LIST = "list"
    FLUSH = "flush"
    DROP = "drop"  # a flush in which a LID or a GID stands only for its own entry
    RECHECK = "recheck"
    RELOAD = "reload"
    RESTART = "restart"
    FETCH = "fetch"
    ADAPTERS = "adapters"
    USAGE = "usage"


class Code(enum.Enum):
    BAD_REQUEST = "bad request"
    OTHER_VERSION = "other version"
    NO_SUCH_HOST = "no such host"
    NOT_PERMITTED = "not permitted"
    FAILED = "failed"


class Refusal(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Request(NamedTuple):
    command: Command
    addresses: tuple[Address, ...] = ()  # none means all
    host: str = THE_DAEMON

    def encode(self) -> bytes:
        keys = (address.key.hex() for address in self.addresses)
        return " ".join([str(VERSION), self.host, self.command.value, *keys]).encode() + b"\n"


def parse_request(line: bytes) -> Request:
    """Raises `Refusal`."""
    version, *words = line.decode("latin-1").split(None, 3 + MAX_ADDRESSES) or [""]
    # After an upgrade, a restart is how the two come to speak one version again.
    if version != str(VERSION) and words[1:] != [Command.RESTART.value]:
        raise Refusal(
            Code.OTHER_VERSION,
            f"the daemon speaks version {VERSION} of the control protocol, and this client"
            " another; after an upgrade, run `acme restart`",
        )
    try:
        host, command, *keys = words
        if len(keys) > MAX_ADDRESSES:
            raise ValueError
        return Request(Command(command), tuple(address_of(key) for key in keys), host)
    except ValueError:
        raise Refusal(Code.BAD_REQUEST, "the daemon does not understand the request") from None


def address_of(hex_key: str) -> Address:
    """Raises ValueError."""
    key = bytes.fromhex(hex_key)
    if not 0 < len(key) <= 1 + ADDRESS_SIZE:
        raise ValueError(hex_key)
    return Address.from_wire(key[0], key[1:].ljust(ADDRESS_SIZE, b"\0"))


def simulation_socket(port: int) -> str:
    """One abstract socket serves all the hosts of a simulation: it needs no file and no root."""
    return f"\0ibacm-simulation-{port}"


class Condition(enum.Enum):
    """An entry's state as an operator sees it, which takes the time and port events in."""

    READY = enum.auto()
    SUSPECT = enum.auto()
    EXPIRED = enum.auto()
    FAILED = enum.auto()
    QUERY_ADDR = enum.auto()
    ADDR_RESOLVED = enum.auto()
    QUERY_ROUTE = enum.auto()


class Row(NamedTuple):
    """One entry of a listing. The client does the decoding, which is most of the work."""

    key: str  # hex
    variant: Document
    state: str
    path: str  # hex, or empty
    gid: str | None
    age: float | None
    hits: int
    address_origin: str | None
    route_origin: str | None
    failure: int  # the status, or 0

"""Where a daemon listens: parsing a service, and finding the local one."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Union

from .addresses import printable
from .errors import bad_argument
from .wire import DEFAULT_PORT

ServiceName = Union[str, "os.PathLike[str]", None]

# The second of each pair is where librdmacm looks, and all that older daemons publish.
LOCAL_SOCKETS = ("/run/ibacm-unix.sock", "/run/ibacm.sock")
PORT_FILES = ("/run/ibacm-tcp.port", "/run/ibacm.port")

# NUL, and the surrogates that stand for no byte.
_NOT_IN_A_PATH = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")
_BRACKETED = re.compile(r"\[([^\[\]]+)\](?::(.*))?", re.DOTALL)


class Service(NamedTuple):
    """A unix socket's path, or a host with a port."""

    name: str  # as the user would type it
    address: str
    port: int | None = None


def parse_service(text: str) -> Service:
    """Read a socket path, `host`, `host:port`, an IPv6 address or `[IPv6]:port`."""
    if "/" in text and not _NOT_IN_A_PATH.search(text):
        return Service(printable(text), text)
    port: str | None
    if bracketed := _BRACKETED.fullmatch(text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    number = _port_number(port) if port is not None else _local_port() or DEFAULT_PORT
    if not (number and text.isprintable() and re.fullmatch(r"[^\s\[\]]+", host)):
        raise bad_argument(
            f"{text!r} is not a service; give a host, host:port, [IPv6]:port or a socket's path"
        )
    return Service(text, host, number)


def candidates(name: ServiceName) -> list[Service]:
    """The services to try in turn. Looked up for each connection, as the daemon may change."""
    if name is None:
        name = os.environ.get("IBACM_SERVICE") or None
    if isinstance(name, os.PathLike):
        name = os.path.join(os.curdir, os.fsdecode(name))
    if isinstance(name, str):
        return [parse_service(name)]
    if name is not None:
        raise bad_argument(f"a service is text or a path, not {name!r}")
    found = [Service(path, path) for path in LOCAL_SOCKETS]
    if port := _local_port():
        suffix = "" if port == DEFAULT_PORT else f":{port}"
        found.append(Service(f"127.0.0.1{suffix}", "127.0.0.1", port))
    return found


def _local_port() -> int | None:
    """The local daemon's TCP port. Like the C library, we expect other hosts to use it too."""
    for path in PORT_FILES:
        try:
            with open(path, encoding="latin-1") as file:
                return _port_number(file.read(32).strip())
        except OSError:
            continue
    return None


def _port_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) <= 0xFFFF else None

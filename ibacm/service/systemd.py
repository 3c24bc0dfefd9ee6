"""Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them."""

from __future__ import annotations

import logging
import os
import re
import socket

import attrs

from .errors import ServiceError, trying_to

_FIRST_DESCRIPTOR = 3
_NETLINK_RDMA = 20


@attrs.frozen
class Inherited:
    listeners: tuple[socket.socket, ...] = ()
    kernel: socket.socket | None = None


def inherited_sockets() -> Inherited:
    """Any number of listening stream sockets, and at most one for RDMA netlink."""
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()) or not count:
        return Inherited()
    if not re.fullmatch("[0-9]{1,9}", count):
        raise ServiceError(f"LISTEN_FDS is {count[:20]!r}, which is not a count of descriptors")
    listeners = []
    kernel = None
    for descriptor in range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + int(count)):
        with trying_to(f"use descriptor {descriptor} from systemd"):
            sock = socket.socket(fileno=descriptor)
        sock.set_inheritable(False)
        if (sock.family, sock.proto) == (socket.AF_NETLINK, _NETLINK_RDMA) and not kernel:
            kernel = sock
        elif sock.type == socket.SOCK_STREAM and _is_listening(sock):
            listeners.append(sock)
        else:
            sock.close()
            raise ServiceError(
                f"cannot use descriptor {descriptor} from systemd: ibacm.socket may have "
                "ListenStream= lines and one 'ListenNetlink=rdma 4', and needs Accept=no"
            )
    return Inherited(tuple(listeners), kernel)


def notify(state: str, log: logging.Logger) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(0.5)
            sock.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("cannot send %s to systemd at %s: %s", state, address, error)


def _is_listening(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

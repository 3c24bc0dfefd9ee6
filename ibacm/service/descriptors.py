"""The descriptors that a daemon starts with: from systemd, or from the program that it replaces."""

from __future__ import annotations

import collections
import enum
import os
import re
import socket

from .errors import ServiceError, trying_to

_FIRST_FROM_SYSTEMD = 3
_NETLINK_RDMA = 20
_ACROSS_EXEC = "IBACM_DESCRIPTORS"  # our PID, and then NAME=NUMBER for each


class Role(enum.Enum):
    """The values are names in the descriptor store, and must stay from release to release."""

    UNIT = "unit"  # ibacm.socket's, whatever name it gives them
    LISTENER = "_listener"
    METRICS = "_metrics"
    CONTROL = "_control"  # never stored
    KERNEL = "_kernel"  # stored only by 0.2.0
    LOCK = "_lock"
    JOURNAL = "_journal"
    SNAPSHOT = "_snapshot"
    HOSTS = "_hosts"  # as the dry run parsed them; never stored
    PACKED_CLIENTS = "_parcel"  # one socket, with the clients' descriptors in its receive queue
    CLIENT = "_client"


Descriptors = collections.defaultdict[Role, list[int]]


def inherit(under_systemd: bool) -> Descriptors:
    """Raises `ServiceError`."""
    found: Descriptors = collections.defaultdict(list)
    roles = {role.value: role for role in Role}
    for name, fd in _from_exec() or (_from_systemd() if under_systemd else []):
        with trying_to(f"use descriptor {fd} from {'systemd' if under_systemd else 'the restart'}"):
            os.set_inheritable(fd, False)
        if name in roles or not name.startswith("_"):
            found[roles.get(name, Role.UNIT)].append(fd)
        else:
            os.close(fd)  # a later release's
    return found


def execute(command: list[str], descriptors: Descriptors) -> None:
    """Replace this program, keeping the PID and so the lock. Raises OSError."""
    named = [(role.value, fd) for role, fds in descriptors.items() for fd in fds]
    text = " ".join([str(os.getpid()), *(f"{name}={fd}" for name, fd in named)])
    try:
        for _, fd in named:
            os.set_inheritable(fd, True)
        os.execve(command[0], command, {**os.environ, _ACROSS_EXEC: text})
    finally:
        for _, fd in named:
            os.set_inheritable(fd, False)


def sort_unit_sockets(fds: list[int]) -> tuple[list[socket.socket], socket.socket | None]:
    """Any number of listening stream sockets, and at most one for RDMA netlink."""
    listeners, kernel = [], None
    for fd in fds:
        with trying_to(f"use descriptor {fd} from systemd"):
            sock = socket.socket(fileno=fd)
        if (sock.family, sock.proto) == (socket.AF_NETLINK, _NETLINK_RDMA) and not kernel:
            kernel = sock
        elif sock.type == socket.SOCK_STREAM and _is_listening(sock):
            listeners.append(sock)
        else:
            sock.close()
            raise ServiceError(
                f"cannot use descriptor {fd} from systemd: ibacm.socket may have "
                "ListenStream= lines and one 'ListenNetlink=rdma 4', and needs Accept=no"
            )
    return listeners, kernel


def memory_file(name: str, content: bytes) -> int:
    """It is on no disk, and only who holds it can read it. Raises OSError."""
    with open(os.memfd_create(name), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(content)
        file.flush()
        return os.dup(file.fileno())


def read_and_close(fd: int) -> bytes:
    with open(fd, "rb") as file:
        file.seek(0)
        return file.read()


def _from_exec() -> list[tuple[str, int]]:
    pid, _, named = os.environ.pop(_ACROSS_EXEC, "").partition(" ")
    pairs = re.findall(r"(\S+)=(\d+)", named) if pid == str(os.getpid()) else []
    return [(name, int(fd)) for name, fd in pairs]


def _from_systemd() -> list[tuple[str, int]]:
    """As sd_listen_fds(3) describes."""
    pid, count, names = (os.environ.pop(f"LISTEN_{key}", "") for key in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()) or not count:
        return []
    if not re.fullmatch("[0-9]{1,6}", count):
        raise ServiceError(f"LISTEN_FDS is {count[:20]!r}, which is not a count of descriptors")
    named = dict(enumerate(names.split(":")))
    return [(named.get(index, ""), _FIRST_FROM_SYSTEMD + index) for index in range(int(count))]


def _is_listening(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

"""One daemon for each node. The C daemon takes the same lock, so each excludes the other."""

from __future__ import annotations

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from ibacm.admin.protocol import CONTROL_SOCKET
from ibacm.serve.shares import credentials

from .errors import ServiceError, trying_to
from .sockets import RUN_FOLDER


def take_lock(path: str, inherited: list[int]) -> tuple[int, ServiceError | None]:
    """Returns the lock, and why an `inherited` one could not move to `path`.

    With none inherited, raises `ServiceError` if another daemon is running.
    """
    for held in inherited:
        with suppress(OSError):
            if os.path.samestat(os.fstat(held), os.stat(path)):
                return held, None
        try:
            moved = _lock(path, is_restart=True)
        except ServiceError as error:
            return held, error
        release_lock(held)
        return moved, None
    return _lock(path, is_restart=False), None


def _lock(path: str, *, is_restart: bool) -> int:
    """Take the lock, and put our PID in its file. The loser changes nothing."""
    with trying_to(f"open the lock file {path}"):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o640)
    try:
        with trying_to(f"lock {path}"):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise ServiceError(_held_by(path, descriptor)) from None
        if not is_restart:
            refuse_if_served()  # the file may have been removed under a running daemon
    except ServiceError:
        os.close(descriptor)
        raise
    _replace_text(descriptor, f"{os.getpid()}\n")
    return descriptor


def release_lock(descriptor: int) -> None:
    # Emptied, not removed: whoever had opened it would lock a file that others cannot see.
    _replace_text(descriptor, "")
    os.close(descriptor)


def _held_by(path: str, descriptor: int) -> str:
    pid = os.read(descriptor, 32).partition(b"\n")[0]
    holder = f" (PID {int(pid)})" if pid.isdigit() else ""
    return f"another ibacm{holder} is running and holds {path}; stop it first"


def _replace_text(descriptor: int, text: str) -> None:
    with suppress(OSError):  # the lock works on a full disk too
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, text.encode(), 0)


def refuse_if_served(folder: Path = RUN_FOLDER) -> None:
    """Raises `ServiceError` if a daemon is running, whether or not it has a lock file."""
    # Not the clients' socket: if that is systemd's, a connection would start the service.
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        is_ours = not probe.connect_ex(str(folder / CONTROL_SOCKET))
        pid = credentials(probe)[0] if is_ours else _c_daemon(folder)
    if pid is not None:
        raise ServiceError(f"another ibacm (PID {pid}) is serving; stop it first")


def _c_daemon(folder: Path) -> int | None:
    """The PID of one that root runs with the same /run as ours."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if (
                os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)").endswith("/ibacm")
                and b"\nUid:\t0\t" in Path(f"/proc/{pid}/status").read_bytes()
                and folder.samefile(f"/proc/{pid}/root{RUN_FOLDER}")
            ):
                return int(pid)
    return None

"""One daemon for each node. The C daemon takes the same lock, so each excludes the other."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

from .errors import ServiceError, trying_to


def take_lock(path: str, refuse_if_served: Callable[[], None]) -> int:
    """Take the lock, and put our PID in its file. The loser changes nothing."""
    with trying_to(f"open the lock file {path}"):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o640)
    try:
        with trying_to(f"lock {path}"):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise ServiceError(_held_by(path, descriptor)) from None
        refuse_if_served()  # the file may have been removed under a running daemon
    except ServiceError:
        os.close(descriptor)
        raise
    _replace_text(descriptor, f"{os.getpid()}\n")
    return descriptor


def move_lock(held: int, path: str) -> int:
    """After a restart. Raises `ServiceError`, and then `held` is still the lock."""
    with suppress(OSError):
        if os.path.samestat(os.fstat(held), os.stat(path)):
            return held
    descriptor = take_lock(path, lambda: None)
    release_lock(held)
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

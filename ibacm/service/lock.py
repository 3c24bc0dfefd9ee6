"""One daemon for each node. The C daemon takes the same lock, so each excludes the other."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .errors import ServiceError, trying_to


@contextmanager
def hold_lock(path: str) -> Iterator[None]:
    """Hold the lock, with our PID in its file. The loser changes nothing."""
    with trying_to(f"open the lock file {path}"):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o640)
    try:
        with trying_to(f"lock {path}"):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise ServiceError(_held_by(path, descriptor)) from None
        _replace_text(descriptor, f"{os.getpid()}\n")
        try:
            yield
        finally:
            # Emptied, not removed: whoever had opened it would lock a file that others cannot see.
            _replace_text(descriptor, "")
    finally:
        os.close(descriptor)


def _held_by(path: str, descriptor: int) -> str:
    pid = os.read(descriptor, 32).partition(b"\n")[0]
    holder = f" (PID {int(pid)})" if pid.isdigit() else ""
    return f"another ibacm{holder} is running and holds {path}; stop it first"


def _replace_text(descriptor: int, text: str) -> None:
    with suppress(OSError):  # the lock works on a full disk too
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, text.encode(), 0)

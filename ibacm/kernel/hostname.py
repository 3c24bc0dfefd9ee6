"""Follows the host name, which DHCP or cloud-init may set after we have started."""

from __future__ import annotations

import contextlib
import select
import socket
from collections.abc import Callable

import trio

_HOSTNAME = "/proc/sys/kernel/hostname"


async def follow_hostname(take: Callable[[str], None]) -> None:
    """Call `take` with the name now, and whenever it is set. Returns if /proc/sys is hidden."""
    hidden = contextlib.suppress(FileNotFoundError, PermissionError)
    with hidden, open(_HOSTNAME, "rb") as file, select.epoll() as changes:
        # The file is always readable, and each sethostname() wakes those who poll it.
        changes.register(file, select.EPOLLIN | select.EPOLLET)
        while True:
            await trio.lowlevel.wait_readable(changes)
            changes.poll(0)
            take(socket.gethostname())

"""Readiness, the watchdog and the descriptor store, as sd_notify(3) describes them."""

from __future__ import annotations

import array
import logging
import os
import socket
from collections.abc import Sequence

import trio

from .descriptors import Role

_START_MICROSECONDS = 90_000_000  # systemd's own default for a start


class Systemd:
    """Without $NOTIFY_SOCKET, it does nothing."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._address = os.environ.get("NOTIFY_SOCKET", "")
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        is_ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._watchdog = int(microseconds) if is_ours and microseconds.isdecimal() else 0

    @property
    def is_listening(self) -> bool:
        return bool(self._address)

    def notify(self, *lines: str, descriptors: Sequence[int] = ()) -> bool:
        """Whether it was sent. systemd acts on it later, and never replies."""
        if not self._address:
            return False
        address = "\0" + self._address[1:] if self._address[0] == "@" else self._address
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(0.5)
                sock.connect(address)
                sock.sendmsg(["\n".join(lines).encode()], rights if descriptors else [])
        except OSError as error:
            self._log.warning("cannot send %s to systemd at %s: %s", lines[0], self._address, error)
            return False
        return True

    def store(self, role: Role, descriptors: Sequence[int]) -> bool:
        """systemd drops a socket that hangs up or has an error."""
        return self.notify("FDSTORE=1", f"FDNAME={role.value}", descriptors=descriptors)

    def replace(self, role: Role, descriptors: Sequence[int] = ()) -> None:
        self.notify("FDSTOREREMOVE=1", f"FDNAME={role.value}")
        if descriptors:
            self.store(role, descriptors)

    async def feed_watchdog(self) -> None:
        """From the event loop, so that whatever stops the loop stops this too."""
        if self._watchdog:
            self.notify(f"WATCHDOG_USEC={self._watchdog}")  # undoes `allow_time_to_start`
            while True:
                await trio.sleep(self._watchdog / 2e6)
                self.notify("WATCHDOG=1")

    def allow_time_to_start(self) -> None:
        """The watchdog runs on through an exec, and a start may wait for a file server."""
        if self._watchdog:
            self.notify(f"WATCHDOG_USEC={max(self._watchdog, _START_MICROSECONDS)}")

"""What lets the blocking client and the async client share the protocol code.

That code is written as generators over non-blocking sockets. Where one would have to wait it
yields a step, and each client waits for the step in its own way. The wait may end early or late,
so the generator checks the socket and the deadline again.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar, Union

from .errors import bad_argument

DEFAULT_TIMEOUT = 30.0


class Ready(NamedTuple):
    """Wait until the socket is readable, or writable."""

    socket: socket.socket
    writable: bool
    seconds: float


class Pause(NamedTuple):
    seconds: float


class InThread(NamedTuple):
    """Run a function that cannot be interrupted, and abandon it if it takes too long."""

    function: Callable[[], None]
    seconds: float


Result = TypeVar("Result")
Steps = Generator[Union[Ready, Pause, InThread], None, Result]


def checked_timeout(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, (int, float)) or not timeout > 0:
        raise bad_argument(f"a time-out is a positive number of seconds or None, not {timeout!r}")
    return timeout


class Deadline:
    def __init__(self, timeout: float, clock: Callable[[], float]) -> None:
        self.timeout = timeout
        self._clock = clock
        self.renew()

    def renew(self) -> None:
        self.end = self._clock() + self.timeout

    def left(self) -> float:
        """Seconds, never negative, and at most a day, since poll() and locks have limits."""
        return max(0.0, min(self.end - self._clock(), 86400.0))

    def within(self, seconds: float) -> Deadline:
        """This deadline, or an earlier one if it is more than `seconds` away."""
        return Deadline(min(seconds, self.left()), self._clock)

    def share(self, parts: int) -> Deadline:
        """An earlier deadline, so that the first of several attempts leaves time for the rest."""
        return Deadline((self.end - self._clock()) / parts, self._clock)

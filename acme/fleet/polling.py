"""Asking many hosts at once, and reading their counters."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

import trio

from libacm import AcmError, ConnectionLost, Counters, ProtocolError, ServiceTimeout, aio

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_TIMEOUT = 5.0

_SPARE_DESCRIPTORS = 10  # for trio itself, and for files that are read meanwhile
_MAX_AT_ONCE = 16384
_REASONS: dict[type[AcmError], str] = {
    ServiceTimeout: "it accepts connections but does not answer, so it is stopped or stuck",
    ConnectionLost: "it hung up without an answer",
    ProtocolError: "the reply is not an ibacm's",
}


class Sample(NamedTuple):
    host: str
    counters: Counters | None
    error: AcmError | None
    time: float  # monotonic

    @property
    def reason(self) -> str:
        return reason_for(self.error) if self.error else ""


def reason_for(error: AcmError) -> str:
    """Without the host's name or advice, so that hosts with one fault have one text."""
    cause = error.__cause__
    if isinstance(cause, OSError):
        return cause.strerror or str(cause)
    return _REASONS.get(type(error)) or str(error.strerror)


async def ask_each(
    items: Sequence[Item], ask: Callable[[Item], Awaitable[Result]], at_once: int = _MAX_AT_ONCE
) -> list[Result]:
    """The results in order. Each call may hold one descriptor."""
    results: dict[int, Result] = {}
    waiting = list(enumerate(items))[::-1]

    async def work() -> None:
        while waiting:
            index, item = waiting.pop()
            results[index] = await ask(item)

    async with trio.open_nursery() as nursery:
        for _ in range(min(len(items), _free_descriptors(), at_once)):
            nursery.start_soon(work)
            # Otherwise the first hosts would time out while thousands of others are started.
            await trio.lowlevel.checkpoint()
            if not waiting:
                break
    return [results[index] for index in range(len(items))]


def poll(hosts: Sequence[str | None], timeout: float) -> list[Sample]:
    """A sample for each host, in order. None is the local daemon."""
    unique = list(dict.fromkeys(hosts))
    read = functools.partial(_sample, timeout=timeout)
    samples = dict(zip(unique, trio.run(ask_each, unique, read)))
    return [samples[host] for host in hosts]


async def _sample(host: str | None, timeout: float) -> Sample:
    name = host or os.environ.get("IBACM_SERVICE") or "localhost"
    try:
        # Not `connect`, so that one time-out covers the name, the connection and the answer.
        async with aio.Client(host, timeout) as client:
            return Sample(name, await client.perf(), None, time.monotonic())
    except AcmError as error:
        return Sample(name, None, error, time.monotonic())


def _free_descriptors() -> int:
    """Raises the soft limit to the hard one first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return max(1, soft - len(os.listdir("/proc/self/fd")) - _SPARE_DESCRIPTORS)

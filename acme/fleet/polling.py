"""Reading the counters of many hosts side by side."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import time
from collections.abc import Sequence
from typing import NamedTuple

import trio

from libacm import AcmError, Counters, ServiceUnavailable, aio

_SPARE_DESCRIPTORS = 10  # for trio itself, and for files that are read on the way
_MOST_AT_ONCE = 16384


class Sample(NamedTuple):
    host: str
    counters: Counters | None
    error: AcmError | None
    time: float  # monotonic

    @property
    def reason(self) -> str:
        """The error without its advice, which would repeat for every host."""
        if self.error is None:
            return ""
        cause = self.error.__cause__
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        return str(self.error.strerror).rpartition("; ")[0] or str(self.error.strerror)

    @property
    def tcp_refused(self) -> bool:
        error = self.error
        return (
            isinstance(error, ServiceUnavailable)
            and error.errno == errno.ECONNREFUSED
            and "/" not in str(error.service)
        )


def poll(hosts: Sequence[str | None], timeout: float) -> list[Sample]:
    """A sample for each host, in order. None is the local daemon."""
    samples: dict[str | None, Sample] = {}
    waiting = list(dict.fromkeys(hosts))[::-1]

    async def work() -> None:
        while waiting:
            host = waiting.pop()
            samples[host] = await _sample(host, timeout)

    async def ask_all(workers: int) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(workers):
                nursery.start_soon(work)
                # Or the first hosts' time would run out while we start on thousands of others.
                await trio.lowlevel.checkpoint()
                if not waiting:
                    break

    trio.run(ask_all, min(len(waiting), _descriptors_to_spend(), _MOST_AT_ONCE))
    return [samples[host] for host in hosts]


async def _sample(host: str | None, timeout: float) -> Sample:
    name = host or os.environ.get("IBACM_SERVICE") or "localhost"
    try:
        # Not `connect`, so that one time-out covers the name, the connection and the answer.
        async with aio.Client(host, timeout) as client:
            return Sample(name, await client.perf(), None, time.monotonic())
    except AcmError as error:
        return Sample(name, None, error, time.monotonic())


def _descriptors_to_spend() -> int:
    """Each host takes one while it is asked. Raises the soft limit as far as that may help."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return max(1, soft - len(os.listdir("/proc/self/fd")) - _SPARE_DESCRIPTORS)

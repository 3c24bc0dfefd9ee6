"""The client for trio.

async with libacm.aio.connect() as acm:
    path = await acm.resolve("host2")
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import trio

from . import operations
from .errors import AcmError
from .path import PathRecord
from .pool import Pool
from .queries import AnyAddress, nodelay_flag, path_query, queries_for, query_for, to_source
from .reports import Endpoint
from .services import ServiceName
from .steps import DEFAULT_TIMEOUT, Deadline, InThread, Pause, Ready, Result, Steps
from .wire import QUERY_SA, Counters

__all__ = ["Client", "connect"]


class Client(trio.abc.AsyncResource):
    """`libacm.Client` with methods to await. Tasks may share it, and any call may be cancelled."""

    def __init__(self, service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT):
        self._pool = Pool(service, timeout, trio.Semaphore)

    async def resolve(
        self,
        destination: AnyAddress | PathRecord,
        source: AnyAddress | None = None,
        nodelay: bool = False,
    ) -> PathRecord:
        query = query_for(destination, to_source(source), nodelay_flag(nodelay))
        return await self._run(operations.resolve, query)

    async def resolve_many(
        self,
        destinations: Iterable[AnyAddress | PathRecord],
        source: AnyAddress | None = None,
        nodelay: bool = False,
        *,
        progress: Callable[[], object] | None = None,
    ) -> list[PathRecord | AcmError]:
        queries = queries_for(destinations, source, nodelay_flag(nodelay))
        return operations.paths_of(await self._run(operations.resolve_all, queries, progress))

    async def resolve_path(self, path: PathRecord, nodelay: bool = False) -> PathRecord:
        return await self._run(operations.resolve, path_query(path, nodelay_flag(nodelay)))

    async def query_sa(self, path: PathRecord) -> PathRecord:
        return await self._run(operations.resolve, path_query(path, QUERY_SA))

    async def perf(self, endpoint: AnyAddress = 0) -> Counters:
        return await self._run(operations.perf, endpoint)

    async def endpoints(self) -> list[Endpoint]:
        return await self._run(operations.endpoints)

    async def aclose(self) -> None:
        self._pool.close()
        await trio.lowlevel.checkpoint()

    async def _run(self, operation: Callable[..., Steps[Result]], *arguments: Any) -> Result:
        deadline = Deadline(self._pool.timeout, trio.current_time)
        turns = self._pool.turns()
        with trio.move_on_after(self._pool.timeout) as waiting:
            await turns.acquire()
        if waiting.cancelled_caught:
            raise self._pool.busy()
        steps = self._pool.run(operation, deadline, arguments)
        try:
            while True:
                await _wait(next(steps))
        except StopIteration as done:
            result: Result = done.value
            return result
        finally:
            steps.close()
            turns.release()


async def _wait(step: Ready | Pause | InThread) -> None:
    with trio.move_on_after(step.seconds):
        if isinstance(step, Ready):
            wait = trio.lowlevel.wait_writable if step.writable else trio.lowlevel.wait_readable
            await wait(step.socket)
        elif isinstance(step, InThread):
            # Under trio's shared limit, 40 slow name lookups would hold up all the others.
            unlimited = trio.CapacityLimiter(math.inf)
            try:
                await trio.to_thread.run_sync(
                    step.function, abandon_on_cancel=True, limiter=unlimited
                )
            except RuntimeError:  # out of threads; the caller asks again
                await trio.sleep(0.05)
        else:
            await trio.sleep_forever()


@contextlib.asynccontextmanager
async def connect(
    service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT
) -> AsyncIterator[Client]:
    """`libacm.connect`, for `async with`."""
    async with Client(service, timeout) as client:
        await client._run(operations.connect)
        yield client

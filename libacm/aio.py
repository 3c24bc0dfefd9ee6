"""The client for asyncio and trio.

async with libacm.aio.connect() as acm:
    path = await acm.resolve("host2")
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, NamedTuple

import anyio
import anyio.abc
import anyio.lowlevel

from . import operations
from .connection import no_answer
from .errors import AcmError
from .limiter import ConnectionLimiter
from .path import PathRecord
from .pipeline import SharedConnection
from .pool import Pool
from .queries import (
    STATUS_AT,
    AnyAddress,
    Query,
    nodelay_flag,
    path_query,
    queries_for,
    query_for,
    read_outcome,
    to_source,
)
from .reports import Endpoint
from .services import ServiceName
from .steps import DEFAULT_TIMEOUT, Deadline, Result, Steps
from .waiting import run_steps
from .wire import NODELAY, QUERY_SA, Counters, Status

__all__ = ["Client", "connect"]


class _Sharing(NamedTuple):
    """What the tasks of one process share."""

    limiter: ConnectionLimiter
    connection: SharedConnection


class Client(anyio.abc.AsyncResource):
    """`libacm.Client` with methods to await. Tasks may share it, and any call may be cancelled.

    It stays with the library, asyncio or trio, that first uses it.
    """

    def __init__(self, service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT):
        self._pool = Pool(
            service,
            timeout,
            lambda count: _Sharing(ConnectionLimiter(count), SharedConnection(service)),
        )
        self._pool_calls = 0

    async def resolve(
        self,
        destination: AnyAddress | PathRecord,
        source: AnyAddress | None = None,
        nodelay: bool = False,
    ) -> PathRecord:
        query = query_for(destination, to_source(source), nodelay_flag(nodelay))
        return await self._resolve(query)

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
        return await self._resolve(path_query(path, nodelay_flag(nodelay)))

    async def query_sa(self, path: PathRecord) -> PathRecord:
        return await self._resolve(path_query(path, QUERY_SA))

    async def perf(self, endpoint: AnyAddress = 0) -> Counters:
        return await self._run(operations.perf, endpoint)

    async def endpoints(self) -> list[Endpoint]:
        return await self._run(operations.endpoints)

    async def aclose(self) -> None:
        self._pool.close()
        for part in self._pool.limiter():
            part.close()
        await anyio.lowlevel.checkpoint()

    async def _resolve(self, query: Query) -> PathRecord:
        """Calls that overlap share a pipelined connection, if the daemon allows that."""
        deadline = Deadline(self._pool.timeout, anyio.current_time)
        shared, reply = self._pool.limiter().connection, None
        if self._pool_calls and not self._pool.is_closed:
            with anyio.move_on_after(deadline.timeout) as waiting:
                reply = await shared.resolve(query, deadline)
                if reply and reply[STATUS_AT] == Status.ENOMEM and not query.flags & NODELAY:
                    async with shared.second_tries:
                        reply = await shared.resolve(query, deadline)
            if waiting.cancelled_caught and reply is None:
                raise no_answer(shared.service_name, deadline)
        if reply is None:
            return await self._run(operations.resolve, query, deadline=deadline)
        outcome = read_outcome(query, reply)
        if isinstance(outcome, AcmError):
            raise outcome
        return outcome.path

    async def _run(
        self,
        operation: Callable[..., Steps[Result]],
        *arguments: Any,
        deadline: Deadline | None = None,
    ) -> Result:
        """Carry out one of `operations` on a connection that nothing else uses meanwhile."""
        pool = self._pool
        deadline = deadline or Deadline(pool.timeout, anyio.current_time)
        limiter, shared = pool.limiter()

        def abandon(sock: socket.socket) -> None:
            if shared.refused_at and not pool.is_closed:
                limiter.keep_until_answered(sock)
            else:
                sock.close()

        self._pool_calls += 1
        try:
            with anyio.CancelScope(deadline=deadline.end) as waiting:
                await limiter.acquire()
            if waiting.cancelled_caught:
                raise pool.busy()
            try:
                return await run_steps(pool.run(operation, deadline, arguments, abandon))
            finally:
                limiter.release()
                pool.close_idle(keep=limiter.limit)
        finally:
            self._pool_calls -= 1


@contextlib.asynccontextmanager
async def connect(
    service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT
) -> AsyncIterator[Client]:
    """`libacm.connect`, for `async with`."""
    async with Client(service, timeout) as client:
        await client._run(operations.connect)
        yield client

"""The blocking client."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from . import operations
from .dialling import is_ready
from .errors import AcmError
from .path import PathRecord
from .pool import Pool
from .queries import AnyAddress, nodelay_flag, path_query, queries_for, query_for, to_source
from .reports import Endpoint
from .services import ServiceName
from .steps import DEFAULT_TIMEOUT, Deadline, InThread, Ready, Result, Steps
from .wire import QUERY_SA, Counters


class Client:
    """A daemon's client, safe to share between threads and across fork().

    `connect` makes one and connects it. Made directly, it connects on its first call.
    """

    def __init__(self, service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT):
        self._pool = Pool(service, timeout, threading.Semaphore)

    def resolve(
        self,
        destination: AnyAddress | PathRecord,
        source: AnyAddress | None = None,
        nodelay: bool = False,
    ) -> PathRecord:
        """The path to a name, an IP address, a `Lid` or a `Gid`.

        With `nodelay` a cache miss raises `NoPath` at once, while the daemon goes on looking.
        """
        query = query_for(destination, to_source(source), nodelay_flag(nodelay))
        return run(self, operations.resolve, query)

    def resolve_many(
        self,
        destinations: Iterable[AnyAddress | PathRecord],
        source: AnyAddress | None = None,
        nodelay: bool = False,
        *,
        progress: Callable[[], object] | None = None,
    ) -> list[PathRecord | AcmError]:
        """A path or an error for each destination, in order. `progress` is called after each.

        The time-out is on the wait for the next answer, not on the whole list.
        """
        queries = queries_for(destinations, source, nodelay_flag(nodelay))
        return operations.paths_of(run(self, operations.resolve_all, queries, progress))

    def resolve_path(self, path: PathRecord, nodelay: bool = False) -> PathRecord:
        """Complete a record that has a `dlid` or a `dgid`, and perhaps a source, P_Key or class."""
        return run(self, operations.resolve, path_query(path, nodelay_flag(nodelay)))

    def query_sa(self, path: PathRecord) -> PathRecord:
        """Have the daemon ask the SA, leaving its cache out of it."""
        return run(self, operations.resolve, path_query(path, QUERY_SA))

    def perf(self, endpoint: AnyAddress = 0) -> Counters:
        """The daemon's counters, or those of the endpoint with this number or address."""
        return run(self, operations.perf, endpoint)

    def endpoints(self) -> list[Endpoint]:
        return run(self, operations.endpoints)

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(service: ServiceName = None, timeout: float | None = DEFAULT_TIMEOUT) -> Client:
    """Connect to a host, `host:port`, `[IPv6]:port` or a socket's path.

    With no service: `$IBACM_SERVICE`, else the local daemon. `timeout` is for each call.
    """
    client = Client(service, timeout)
    run(client, operations.connect)
    return client


def run(client: Client, operation: Callable[..., Steps[Result]], *arguments: Any) -> Result:
    """Carry out one of `operations`, blocking at each step."""
    pool = client._pool
    deadline = Deadline(pool.timeout, time.monotonic)
    limiter = pool.limiter()
    while not limiter.acquire(timeout=deadline.left()):
        if not deadline.left():
            raise pool.busy()
    steps = pool.run(operation, deadline, arguments)
    try:
        while True:
            step = next(steps)
            if isinstance(step, Ready):
                is_ready(*step)
            elif isinstance(step, InThread):
                _run_in_thread(step)
            else:
                time.sleep(step.seconds)
    except StopIteration as done:
        result: Result = done.value
        return result
    finally:
        steps.close()
        limiter.release()


def _run_in_thread(step: InThread) -> None:
    thread = threading.Thread(target=step.function, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # out of threads, or the interpreter is exiting; this ignores the time-out
        step.function()
    else:
        thread.join(step.seconds)

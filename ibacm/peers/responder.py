"""Answers peers' address requests, `send_depth` at a time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

import trio

from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD

from ..base.waiting import start
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FabricError
from ..mad.acm import PeerResponse

_MOST_SENDERS = 64  # no send queue is deeper


class PendingResponse(NamedTuple):
    address: Address
    tid: int
    gid: Gid
    lid: int
    qpn: int
    mgid: Gid


class Responder:
    def __init__(self, info: EndpointInfo, find_path: Callable[[Gid], Awaitable[bytes]]) -> None:
        """`find_path` awaits only futures, and returns nothing if there is no path."""
        self._info = info
        self._context = info.context
        self._find_path = find_path
        self._without_path: set[PendingResponse] = set()
        self._enqueue, self._queued = trio.open_memory_channel[tuple[PendingResponse, bytes]](
            info.context.limits.peer_lookups
        )

    def answer(self, response: PendingResponse) -> None:
        """Respond along our route to the peer, since the group's SL is not safe on a torus."""
        if response in self._without_path:
            return
        if self._context.peer_lookups.take():
            start(self._find_path_and_enqueue(response))
        else:
            self._context.drop("overload", response.lid)

    async def _find_path_and_enqueue(self, response: PendingResponse) -> None:
        self._without_path.add(response)
        try:
            if path := await self._find_path(response.gid):
                self._enqueue.send_nowait((response, path))
        except trio.WouldBlock:
            self._context.drop("overload", response.lid)
        finally:
            self._without_path.remove(response)
            self._context.peer_lookups.release()

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            for _ in range(min(self._context.options.send_depth, _MOST_SENDERS)):
                nursery.start_soon(self._send_queued)
        raise AssertionError("unreachable")

    async def _send_queued(self) -> None:
        info = self._info
        async for response, path in self._queued:
            if response.address not in info.addresses:  # it left us while we waited for the path
                continue
            target = info.target_along(PATH_RECORD.decode(path), response.qpn)
            try:
                await info.sender.send(target, PeerResponse(response.tid, [response.mgid]).encode())
            except FabricError as error:
                self._context.report(f"{info}: cannot answer LID {target.lid}: {error}")

"""Sends our answers to peers' address requests, `send_depth` at a time."""

from __future__ import annotations

import collections
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Gid
from libacm.path import PATH_RECORD

from ..endpoint_info import EndpointInfo
from ..fabric.interface import FabricError
from ..mad.acm import PeerResponse
from ..retry import Signal


@attrs.frozen
class PendingResponse:
    """An answer that a peer waits for."""

    tid: int
    qpn: int
    mgid: Gid


class Responder:
    def __init__(self, place: EndpointInfo) -> None:
        self._place = place
        self._waiting: collections.deque[tuple[PendingResponse, bytes]] = collections.deque()
        self._added = Signal()

    def answer(self, owed: PendingResponse, path: bytes) -> None:
        context = self._place.context
        if len(self._waiting) >= context.limits.peer_lookups:
            context.drop("overload", PATH_RECORD.decode(path).dlid)
            return
        self._waiting.append((owed, path))
        self._added.set()

    async def run(self) -> NoReturn:
        slots = trio.Semaphore(self._place.context.options.send_depth)
        async with trio.open_nursery() as nursery:
            while True:
                while not self._waiting:
                    await self._added.wait()
                await slots.acquire()
                nursery.start_soon(self._send, slots, *self._waiting.popleft())
        raise AssertionError("unreachable")

    async def _send(self, slots: trio.Semaphore, owed: PendingResponse, path: bytes) -> None:
        target = self._place.target_along(PATH_RECORD.decode(path), owed.qpn)
        try:
            await self._place.outlet.send(target, PeerResponse(owed.tid, [owed.mgid]).encode())
        except FabricError as error:
            self._place.context.report(f"{self._place}: cannot answer LID {target.lid}: {error}")
        finally:
            slots.release()

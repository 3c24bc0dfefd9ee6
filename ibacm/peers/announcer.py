"""Tells the peers of our addresses, and notices when another node has one of them too."""

from __future__ import annotations

import contextlib
import math
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Address, Gid

from ..base.waiting import Signal
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FabricError, Target
from .client import AddressClient
from .groups import Groups, group_target

# Nodes start together, and the switches need a moment to forward a new member's datagrams.
_JITTER = 0.5, 1.5
_PACE = 0.01  # an announcement costs each listener about 100 us, so this is 1% of a core
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # between two checks that a conflict still holds
_MOST_SILENCES = 2  # so that one lost datagram ends no conflict


@attrs.define
class _Conflict:
    rival: Target
    began: float
    check_at: float
    silences: int = 0


class Announcer:
    def __init__(self, info: EndpointInfo, groups: Groups, client: AddressClient) -> None:
        self._info = info
        self._groups = groups
        self._client = client
        self._unannounced: dict[Address, None] = {}
        self._conflicts: dict[Address, _Conflict] = {}
        self.wake = Signal()

    @property
    def conflicts(self) -> dict[Address, Gid]:
        """Each of our addresses that another node has too, with that node's GID."""
        return {
            address: conflict.rival.gid
            for address, conflict in self._conflicts.items()
            if conflict.rival.gid and address in self._info.addresses
        }

    def announce(self, addresses: list[Address]) -> None:
        if self._info.context.options.announce:
            self._unannounced.update(dict.fromkeys(addresses))
            self.wake.set()

    def note_conflict(self, address: Address, rival: Target) -> None:
        conflict, now = self._conflicts.get(address), trio.current_time()
        if conflict is None:
            self._conflicts[address] = _Conflict(rival, now, now + _FIRST_PAUSE)
            self._info.context.report(
                f"{self._info}: {rival.gid} (LID {rival.lid}) has our address {address} too, so"
                " peers reach either node; remove it from one of them"
            )
            self.wake.set()
        else:
            conflict.rival, conflict.silences = rival, 0
            conflict.check_at = now + min(_FIRST_PAUSE + (now - conflict.began) / 4, _LONGEST_PAUSE)

    async def run(self) -> NoReturn:
        while True:
            while self._unannounced and self._groups.base:
                await trio.sleep(self._info.context.random.uniform(*_JITTER))
                await self._announce_all()
            await self._check_conflicts()
            times = [conflict.check_at for conflict in self._conflicts.values()]
            await self.wake.wait_until(min(times, default=math.inf))

    async def _announce_all(self) -> None:
        while self._unannounced and (group := self._groups.base):
            address = next(iter(self._unannounced))
            del self._unannounced[address]
            await self._ask(address, group_target(group))

    async def _check_conflicts(self) -> None:
        """Ask each rival by unicast, since a multicast would point all peers at us."""
        for address, conflict in list(self._conflicts.items()):
            now = trio.current_time()
            if now < conflict.check_at:
                continue
            if conflict.silences >= _MOST_SILENCES or address not in self._info.addresses:
                del self._conflicts[address]
                self._info.context.log.info("%s: %s has one owner again", self._info, address)
                self.announce([address])
                continue
            conflict.check_at = now + _FIRST_PAUSE
            conflict.silences += 1
            await self._ask(address, conflict.rival)

    async def _ask(self, address: Address, target: Target) -> None:
        if address in self._info.addresses:
            with contextlib.suppress(FabricError):
                await self._client.ask_for_own(address, target)
            await trio.sleep(_PACE)

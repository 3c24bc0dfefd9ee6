"""The switch: carries datagrams between ports, and loses, repeats or delays them on request."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from random import Random
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Gid

from ..interface import FIRST_MULTICAST_LID, Datagram, Target
from .adapter import SimulatedChannel, SimulatedPort, may_talk
from .sa import SimulatedSa

SM_LID = 1


@attrs.frozen
class Packet:
    """`source` is None for the SA's."""

    source: SimulatedPort | None
    pkey: int
    target: Target
    datagram: Datagram
    time: float = attrs.Factory(trio.current_time)


class Subnet:
    def __init__(self, random: Random | None = None, number: int = 0) -> None:
        """Subnets differ in their SMs' GUIDs, by `number`. All have the prefix fe80::."""
        self._number = number
        self.random = random or Random()
        self.sa = SimulatedSa(self)
        self.sm_lid = SM_LID
        self.loss = 0.0
        self.duplication = 0.0
        self.delay: Callable[[], float] = lambda: 0.0
        # Sees every packet that is sent, and loses it by returning False.
        self.tap: Callable[[Packet], bool] = lambda packet: True
        self._by_gid: dict[Gid, SimulatedPort] = {}
        self._by_lid: dict[int, SimulatedPort] = {}
        self._scheduled: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    @property
    def ports(self) -> list[SimulatedPort]:
        """Those that are active."""
        return list(dict.fromkeys(self._by_gid.values()))

    @property
    def sm_gid(self) -> Gid:
        """An SM at another LID is on another port."""
        return Gid(f"fe80::100:0:{self._number:x}:{self.sm_lid:x}")

    @property
    def top_lid(self) -> int:
        return max(self._by_lid, default=self.sm_lid)

    def port_at(self, lid: int) -> SimulatedPort | None:
        return self._by_lid.get(lid)

    def port_with(self, gid: Gid) -> SimulatedPort | None:
        return self._by_gid.get(gid)

    def change(self, port: SimulatedPort, **changes: object) -> None:
        """Set fields of a port's state, as the SM or a cable would, and raise an event."""
        old = port.state
        new = port.state = attrs.evolve(old, sm_lid=self.sm_lid, **changes)  # type: ignore[arg-type]
        was_active = self._by_gid.get(old.gid) is port
        if was_active:
            for gid in old.gids:
                del self._by_gid[gid]
            for lid in range(old.lid, old.lid + (1 << old.lmc)):
                if self._by_lid.get(lid) is port:
                    del self._by_lid[lid]
        if new.active:
            self._by_gid.update(dict.fromkeys(new.gids, port))
            self._by_lid.update(dict.fromkeys(range(new.lid, new.lid + (1 << new.lmc)), port))
        port.raise_event()
        if was_active != new.active:
            self.sa.report(port)

    def stop_sm(self) -> None:
        """Ports stay active and switches keep forwarding, but the SA answers nobody."""
        self.sa.is_running = False

    def restart_sm(self, lid: int | None = None) -> None:
        """A new SM knows no groups and no subscriptions, and tells every port to register again."""
        self.sm_lid = lid or self.sm_lid
        self.sa.forget()
        self.sa.is_running = True
        for port in self.ports:
            self.change(port)

    def transmit(
        self, source: SimulatedPort | None, pkey: int, target: Target, datagram: Datagram
    ) -> None:
        packet = Packet(source, pkey, target, datagram)
        if not self.tap(packet) or (self.loss and self.random.random() < self.loss):
            return
        is_doubled = self.duplication and self.random.random() < self.duplication
        for _ in range(2 if is_doubled else 1):
            self.after(self.delay(), lambda: self._deliver(packet))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        if seconds <= 0:
            action()
            return
        when = trio.current_time() + seconds
        heapq.heappush(self._scheduled, (when, next(self._order), action))
        self._sleep.deadline = min(self._sleep.deadline, when)

    async def run(self) -> NoReturn:
        """Needed only for what is delayed."""
        while True:
            soonest = self._scheduled[0][0] if self._scheduled else math.inf
            with trio.move_on_at(soonest) as self._sleep:
                await trio.sleep_forever()
            while self._scheduled and self._scheduled[0][0] <= trio.current_time():
                heapq.heappop(self._scheduled)[2]()

    def _deliver(self, packet: Packet) -> None:
        target = packet.target
        channels: list[SimulatedChannel] = []
        if target.lid == self.sm_lid and packet.source:
            self.sa.receive(packet)
        elif target.lid >= FIRST_MULTICAST_LID:
            # An adapter loops multicast back by itself, joined or not.
            ports = dict.fromkeys([*self.sa.members(target.lid), packet.source])
            group = target.gid, target.lid
            for port in filter(None, ports):
                channels += [each for each in port.channels.values() if group in each.groups]
        else:
            port_at = self._by_lid.get(target.lid)
            is_there = port_at and (target.gid is None or target.gid in port_at.state.gids)
            if port_at and is_there:
                channels = port_at.channels_on(target.qpn)
        for channel in channels:
            if channel.port.state.active and may_talk(packet.pkey, channel.pkey):
                channel.deliver(packet.datagram)

"""A port's channel to the SA, which is apart from the endpoints' because of its partition."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from ..base.context import Context
from ..base.retry import keep_open
from ..base.waiting import Signal
from ..fabric.interface import (
    Channel,
    Device,
    FabricError,
    LockedMemoryRefused,
    MadAgent,
    NotPermitted,
    PortState,
    Target,
)
from ..fabric.sender import Sender
from ..mad.sa import SA_QPN, SaMad, parse_sa_mad
from .tables import sa_pkey_index, sa_target

TID_MASK = 0xFFFFFFFF  # the kernel's MAD layer overwrites the upper half


class SaChannel:
    def __init__(self, context: Context, device: Device, port: int, label: Callable[[], str]):
        self._context = context
        self._device = device
        self._port = port
        self._label = label
        self._state = PortState(active=False)
        self.target = Target(0, SA_QPN)
        self._pkey_index = 0
        self._sender = Sender()
        self._agent: MadAgent | None = None
        self._session = trio.CancelScope()
        self._changed = Signal()
        self._opened = trio.Event()
        self._has_opened = False
        self.problem = ""
        self.locked_memory_refused = False
        is_verbs_free = context.options.addr_prot == "none"
        self.transport = "umad" if is_verbs_free else context.options.sa_transport

    @property
    def sm_lid(self) -> int:
        return self._state.sm_lid

    @property
    def is_up(self) -> bool:
        return self._state.active

    @property
    def qpn(self) -> int | None:
        return self._sender.channel.qpn if self._sender.channel else None

    def follow(self, state: PortState) -> None:
        self._state = state
        if not state.active:
            return
        self.target, index = sa_target(state), sa_pkey_index(state)
        if index != self._pkey_index:
            self._pkey_index = index
            self._session.cancel()
        self._changed.set()

    async def send(self, payload: bytes) -> None:
        if not (self.problem or self._opened.is_set()):
            with trio.move_on_after(1):
                await self._opened.wait()
        if self.problem or not self._state.active:
            raise FabricError(self.problem or "the port is down")
        if self._agent:
            # Recent kernels send nothing for an agent that has 16 unanswered requests, so the
            # kernel must give up on a try when we do.
            self._agent.timeout = self._context.options.timeout / 1000
        await self._sender.send(self.target, payload)

    def open_probe(self, transport: str, timeout: float) -> Channel:
        """A second channel to the SA, which the caller closes."""
        if transport == "verbs":
            return self._device.open_channel(self._port, self._pkey_index, 1)
        return self._device.open_mad_channel(self._port, self._pkey_index, timeout)

    def use_umad(self, reason: str) -> None:
        """From now on."""
        self._context.log.warning("%s: %s, so reaching it through umad", self._label(), reason)
        self.transport = "umad"
        self._session.cancel()

    async def receive(self) -> SaMad:
        """The next MAD from the SA. `run` calls this, except while `leave` runs."""
        assert self._sender.channel
        while True:
            datagram = await self._sender.channel.receive()
            try:
                mad = parse_sa_mad(datagram.payload)
            except ValueError as error:
                self._context.drop("malformed", datagram.lid, error)
                continue
            if datagram.lid >> self._state.lmc == self.sm_lid >> self._state.lmc:
                return mad
            self._context.drop("unsolicited", datagram.lid, "from a port that is not the SM's")

    async def run(
        self,
        reopened: Callable[[], None],
        handle: Callable[[SaMad], Awaitable[None]],
        leave: Callable[[], Awaitable[None]],
    ) -> NoReturn:
        """Keep a channel open. `leave` gets a moment with each one before it is closed."""

        async def serve() -> None:
            with trio.CancelScope() as self._session:
                await self._serve(self._open(), reopened, handle, leave)

        while not self._state.active:
            await self._changed.wait()
        await keep_open(serve, self._note_problem, self._context.random, self._changed)

    def _note_problem(self, error: FabricError) -> None:
        if str(error) != self.problem:
            self._context.report(f"{self._label()}: cannot reach the SA: {error}")
        self.problem = str(error)
        self.locked_memory_refused = isinstance(error, LockedMemoryRefused)
        self._opened.set()

    def _open(self) -> Channel:
        options = self._context.options
        if self.transport == "verbs":
            try:
                depth = max(256, 2 * (options.sa_depth or 0))
                return self._device.open_channel(self._port, self._pkey_index, depth)
            except NotPermitted:
                self._context.log.warning(
                    "%s: without CAP_NET_RAW, reaching the SA through umad", self._label()
                )
                self.transport = "umad"
        timeout = options.timeout / 1000
        self._agent = self._device.open_mad_channel(self._port, self._pkey_index, timeout)
        return self._agent

    async def _serve(
        self,
        channel: Channel,
        reopened: Callable[[], None],
        handle: Callable[[SaMad], Awaitable[None]],
        leave: Callable[[], Awaitable[None]],
    ) -> NoReturn:
        self._sender.channel, self.problem, self.locked_memory_refused = channel, "", False
        self._opened.set()
        try:
            if self._has_opened:
                reopened()
            self._has_opened = True
            while True:
                await handle(await self.receive())
        finally:
            with trio.move_on_after(0.25) as leaving:
                leaving.shield = True
                await leave()
            self._opened = trio.Event()
            await self._sender.close()

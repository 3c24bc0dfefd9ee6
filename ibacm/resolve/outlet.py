"""The sending side of a channel that may be replaced while other tasks use it."""

from __future__ import annotations

import trio

from ..fabric.interface import Channel, FabricError, Target


class Outlet:
    def __init__(self) -> None:
        self.channel: Channel | None = None
        self._sends: set[trio.CancelScope] = set()

    async def send(self, target: Target, payload: bytes, timeout: float = 1) -> None:
        """Raises `FabricError` unless the datagram has left."""
        if self.channel is None:
            raise FabricError("the queue pair is closed")
        with trio.move_on_after(timeout) as sending:
            self._sends.add(sending)
            try:
                return await self.channel.send(target, payload)
            finally:
                self._sends.remove(sending)
        raise FabricError("the adapter did not send it")

    async def close(self) -> None:
        """Close the channel, once the sends have let go of it. Works under cancellation."""
        channel, self.channel = self.channel, None
        for sending in self._sends:
            sending.cancel()
        with trio.CancelScope(shield=True):
            while self._sends:
                await trio.lowlevel.checkpoint()
        if channel:
            channel.close()

"""The sending side of a channel that may be replaced while other tasks use it."""

from __future__ import annotations

import trio

from .interface import Channel, FabricError, Target


class Sender:
    def __init__(self) -> None:
        self.channel: Channel | None = None
        self._sending = 0
        self._closer = trio.lowlevel.ParkingLot()

    async def send(self, target: Target, payload: bytes) -> None:
        """Raises `FabricError` unless the datagram has left."""
        if self.channel is None:
            raise FabricError("the queue pair is closed")
        self._sending += 1
        try:
            await self.channel.send(target, payload)
        finally:
            self._sending -= 1
            if self._closer:
                self._closer.unpark_all()

    async def close(self) -> None:
        """Close the channel, once the sends have let go of it. Works under cancellation."""
        channel, self.channel = self.channel, None
        with trio.CancelScope(shield=True):
            while self._sending:
                await self._closer.park()
        if channel:
            channel.close()

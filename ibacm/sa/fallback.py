"""Some subnet managers answer only QP 1. When ours is one of them, reach it through umad."""

from __future__ import annotations

import contextlib
from typing import NoReturn

import trio

from ..fabric.interface import FabricError
from ..mad.sa import SA_MAD, Attribute, Method, SaMad
from .channel import SaChannel
from .client import SaClient

# In turns, so that neither a lost packet nor an SM that comes back passes for such an SM.
_TRANSPORTS = ("umad", "verbs") * 3 + ("umad",)
_PROBE_SECONDS = 0.3
_PAUSE = 10.0


async def fall_back_to_umad(channel: SaChannel, sa: SaClient) -> NoReturn:
    while True:
        await sa.went_unanswered.wait()
        if channel.transport == "verbs" and channel.is_up and sa.is_silent:
            with contextlib.suppress(FabricError):
                if await _answers_only_umad(channel) and sa.is_silent:
                    channel.use_umad("the SA answers only QP 1")
            await trio.sleep(_PAUSE)


async def _answers_only_umad(sa_channel: SaChannel) -> bool:
    for tid, transport in enumerate(_TRANSPORTS, 1):
        query = SA_MAD.encode(SaMad(Method.GET, Attribute.CLASS_PORT_INFO, tid))
        channel = sa_channel.open_probe(transport, _PROBE_SECONDS)
        with contextlib.closing(channel), trio.move_on_after(_PROBE_SECONDS) as silence:
            await channel.send(sa_channel.target, query)
            await channel.receive()
        if silence.cancelled_caught != (transport == "verbs"):
            return False
    return True

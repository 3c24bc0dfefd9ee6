"""`sa_notices`: have the SA tell us when a port comes or goes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Gid

from ..base.context import Context
from ..base.retry import keep_registered
from ..base.waiting import Signal
from ..fabric.interface import FabricError
from ..mad.sa import (
    INFORM_INFO,
    NOTICE,
    SA_MAD,
    TRAP_GID_CAME,
    TRAP_GID_WENT,
    Attribute,
    InformInfo,
    Method,
    SaMad,
)
from .channel import SaChannel
from .client import SaClient

_TRAPS = TRAP_GID_CAME, TRAP_GID_WENT


class Notices:
    def __init__(
        self,
        context: Context,
        channel: SaChannel,
        sa: SaClient,
        label: Callable[[], str],
        on_change: Callable[[Gid, bool], None],
        on_gap: Callable[[], None],
    ) -> None:
        """`on_gap` is called once we are subscribed again, as we may have missed reports."""
        self._context = context
        self._channel = channel
        self._sa = sa
        self._label = label
        self._on_change = on_change
        self._on_gap = on_gap
        self._again = Signal()
        self._may_be_subscribed = self._has_subscribed = False

    def renew(self) -> None:
        """A new SM knows nothing of us."""
        self._again.set()

    async def run(self) -> NoReturn:
        await keep_registered(self._subscribe, self._again, self._context.random)

    async def take_report(self, mad: SaMad) -> None:
        notice = NOTICE.decode(mad.record)
        if notice.is_generic and notice.trap in _TRAPS:
            came = notice.trap == TRAP_GID_CAME
            self._context.log.debug(
                "%s: %s %s", self._label(), notice.gid, "came" if came else "went"
            )
            self._on_change(notice.gid, came)
        # If this is lost the report comes again.
        with contextlib.suppress(FabricError):
            await self._channel.send(
                SA_MAD.encode(attrs.evolve(mad, method=Method.REPORT_RESPONSE))
            )

    async def unsubscribe(self) -> None:
        """OpenSM keeps a subscription until the queue pair that made it ends it."""
        qpn = self._channel.qpn
        if not self._may_be_subscribed or qpn is None:
            return
        self._may_be_subscribed = False
        unconfirmed = set(_TRAPS)
        with contextlib.suppress(FabricError):
            # The kernel's MAD layer refuses an ID that is in flight, so each try has its own.
            for attempt in itertools.count():
                for trap in sorted(unconfirmed):
                    record = INFORM_INFO.encode(InformInfo(trap, subscribe=0, qpn=qpn))
                    mad = SaMad(
                        Method.SET, Attribute.INFORM_INFO, attempt << 8 | trap, record=record
                    )
                    await self._channel.send(SA_MAD.encode(mad))
                with trio.move_on_after(0.1):
                    while unconfirmed:
                        unconfirmed.discard((await self._channel.receive()).tid & 0xFF)
                    return

    async def _subscribe(self) -> bool:
        if not self._channel.is_up:
            return True
        self._may_be_subscribed = True
        for trap in _TRAPS:
            record = INFORM_INFO.encode(InformInfo(trap, subscribe=1))
            outcome = await self._sa.ask(Method.SET, Attribute.INFORM_INFO, 0, record)
            if outcome.status:
                self._context.report(
                    f"{self._label()}: could not subscribe to trap {trap} at the SA"
                    f" (LID {self._channel.sm_lid}): {outcome.reason}; will try again"
                )
                return False
        if self._has_subscribed:
            self._on_gap()
        self._has_subscribed = True
        self._context.log.info("%s: subscribed to the SA's notices", self._label())
        return True

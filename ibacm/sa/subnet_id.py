"""Which subnet a port is on. Most subnets have the prefix fe80::, and an SM at LID 1."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import NoReturn

from libacm.path import PATH_RECORD, PathRecord

from ..base.retry import keep_registered
from ..base.waiting import Signal
from ..fabric.interface import PortState
from ..mad.sa import Attribute, Method, path_mask
from .client import SaClient
from .tables import sa_pkey_index


class SubnetId:
    """Names a subnet by the port GUID of its master SM, which is the same for all its ports.

    The GUID is read from the path to the SM's LID, since an SA may refuse us other records.
    """

    def __init__(self, sa: SaClient, random: Random, on_change: Callable[[], None]) -> None:
        self._sa = sa
        self._random = random
        self._on_change = on_change
        self._state = PortState(active=False)
        self._is_wanted = False
        self._again = Signal()
        self.value: str | None = None

    def want(self) -> None:
        """Until this is called the SA is not asked: a node with one port has no use for it."""
        if not self._is_wanted:
            self._is_wanted = True
            self._again.set()

    def follow(self, state: PortState) -> None:
        self._state = state
        if not state.active:
            self.value = None  # the cable may come back on another subnet
        self._again.set()

    async def run(self) -> NoReturn:
        await keep_registered(self._ask, self._again, self._random)

    async def _ask(self) -> bool:
        state = self._state
        if not (self._is_wanted and state.active and state.pkeys):
            return True
        pkey = state.pkeys[sa_pkey_index(state)]
        path = PathRecord(sgid=state.gid, dlid=state.sm_lid, pkey=pkey)
        query = Method.GET, Attribute.PATH_RECORD, path_mask(path), bytes(path)
        outcome = await self._sa.ask(*query)
        if not outcome.status and state is self._state:
            value = f"0x{PATH_RECORD.decode(outcome.record).dgid.packed[8:].hex()}"
            if value != self.value:
                self.value = value
                self._on_change()
        return outcome.is_answer

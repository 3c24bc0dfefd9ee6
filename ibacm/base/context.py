"""What all the parts of one daemon share."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from random import Random

from ..config.load import Config
from ..config.options import Options
from .counters import Counters, Statistics
from .events import Events
from .host import Host
from .limits import Limits, Quota
from .usage import Usage


class Context:
    def __init__(
        self, config: Config, host: Host, log: logging.Logger, limits: Limits, random: Random
    ) -> None:
        self.config = config
        self.host = host
        self.log = log
        self.limits = limits
        self.random = random
        self.first_lids: dict[bytes, int] = {}  # by port GUID; they outlive a driver's reload
        # For each endpoint that there has been, its `cache.addresses.Refuted`.
        self.refuted_lines: dict[str, dict[bytes, tuple[bytes, bool]]] = {}
        self.wall_time: Callable[[], float] = time.time  # the clock of files' times
        self.events = Events(log)
        self.totals = Counters()
        self.statistics = Statistics()
        self.usage = Usage()
        self.local_lookups = Quota(limits.lookups)
        self.remote_lookups = Quota(limits.remote_lookups)
        self.peer_lookups = Quota(limits.peer_lookups)

    @property
    def options(self) -> Options:
        """Read it at each use: a reload replaces it."""
        return self.config.options

    @property
    def wants_every_request(self) -> bool:
        """Whether no hit loop may answer, because each request is to be declined or logged."""
        return self.options.observe or self.options.log_level >= 2

    def report(self, message: str) -> None:
        """Log a failure, and keep it for `acme status`. Each calling line is a kind of message."""
        caller = sys._getframe(1)
        self.log.warning("%s", message, stacklevel=2)
        self.statistics.note_error((caller.f_code, caller.f_lineno), message)

    def drop(self, reason: str, lid: int, detail: object = "") -> None:
        """Count a datagram that is of no use."""
        self.statistics.drops[reason] += 1
        self.log.debug("dropped a datagram from LID %d: %s %s", lid, reason, detail, stacklevel=2)

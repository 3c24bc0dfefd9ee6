"""Lookups that have just failed, so that the next request need not wait for the same failure."""

from __future__ import annotations

import collections
from typing import NamedTuple

from .keys import Key
from .policy import Failed


class Failure(NamedTuple):
    status: int
    kind: Failed
    sequence: int
    expires: float
    gid: bytes  # of the port that had no route, if it was asked for by name


class Failures(collections.OrderedDict[Key, Failure]):
    """Oldest first. Adding one drops those that have expired, so an idle daemon needs no timer."""

    def add(self, key: Key, failure: Failure, now: float, limit: int) -> None:
        self.pop(key, None)
        while self and (len(self) >= limit or next(iter(self.values())).expires <= now):
            self.popitem(last=False)
        self[key] = failure

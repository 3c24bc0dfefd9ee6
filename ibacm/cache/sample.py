"""After a port event, a few of a table's routes are checked in place of all of them.

Otherwise the first job would send the new SM one query for every pair of nodes.
"""

from __future__ import annotations

import attrs

SIZE = 32


@attrs.define
class Sample:
    members: set[bytes] = attrs.Factory(set)  # GIDs whose checks are under way or have agreed
    agreed: set[bytes] = attrs.Factory(set)
    has_failed: bool = False  # the SA has disagreed with the table

    def needs(self, gid: bytes) -> bool:
        """Whether the route to this port is one that must be checked."""
        return self.has_failed or len(self.members) < SIZE or gid in self.members

    def begin_check(self, gid: bytes) -> None:
        if len(self.members) < SIZE:
            self.members.add(gid)

    def record(self, gid: bytes, agrees: bool) -> None:
        if agrees and gid in self.members:
            self.agreed.add(gid)
        self.has_failed |= not agrees

    def end_check(self, gid: bytes) -> None:
        """If it was shed or unanswered, the next route that is used replaces it."""
        if gid not in self.agreed:
            self.members.discard(gid)

    @property
    def is_decided(self) -> bool:
        return self.has_failed or len(self.agreed) >= SIZE

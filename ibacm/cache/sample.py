"""After a port event, a few of a table's routes are checked in place of all of them.

Otherwise the first job would send the new SM one query for every pair of nodes.
"""

from __future__ import annotations

import attrs

SIZE = 32


@attrs.define
class Sample:
    members: set[bytes] = attrs.Factory(set)  # GIDs
    agreed: int = 0
    has_failed: bool = False  # the SA has disagreed with the table

    def admits(self, gid: bytes) -> bool:
        """Whether the route to this port is one that must be checked."""
        if len(self.members) < SIZE:
            self.members.add(gid)
        return self.has_failed or gid in self.members

    def record(self, gid: bytes, agrees: bool) -> None:
        self.agreed += agrees and gid in self.members
        self.has_failed |= not agrees

    @property
    def is_decided(self) -> bool:
        return self.has_failed or self.agreed >= SIZE

"""Limits how long a daemon may go on giving a stale answer that is wrong.

It may do so while the SA or the peers are silent, and while a table's sample stands for the route.
Like the oracle, this sees only events and packets.
"""

import math

import attrs
import trio

# After a fault: a query lasts up to 26 s, and its failure is remembered for 5 s.
RECOVERY = 35
TABLE_TIMEOUT = 17


@attrs.define
class Table:
    """The last table that one endpoint has been sent."""

    rows: dict  # GID -> LID, of those that no later news has touched
    event_at: float = math.inf  # the first since the table came
    asked_at: float = math.inf  # for the next one
    refuted_at: float = math.inf

    def take_news(self, gid, lid, is_certain):
        """A port is at this LID, or nowhere if that is None. `is_certain`: the daemon reads it."""
        touched = [row for row in self.rows.items() if row[0] == gid or row[1] == lid]
        now = trio.current_time()
        for row in touched:
            del self.rows[row[0]]
            if is_certain and row != (gid, lid) and self.event_at < now:
                self.refuted_at = min(self.refuted_at, now)


class StaleLimit:
    def __init__(self):
        self.tables = {}  # by port and P_Key
        self._sa_well_from = self._peers_well_from = -math.inf
        self._changed_at = {}  # by port: its last event, or a change of its daemon's options

    def note_health(self, *, sa, peers):
        """Whether the SA, and all the peers, can be reached without loss or delay."""
        now = trio.current_time()
        self._sa_well_from = min(self._sa_well_from, now + RECOVERY) if sa else math.inf
        self._peers_well_from = min(self._peers_well_from, now + RECOVERY) if peers else math.inf

    def note_change(self, port):
        """Its daemon may have to join the group again before it can answer."""
        now = self._changed_at[port] = trio.current_time()
        self._peers_well_from = max(self._peers_well_from, now + RECOVERY)

    def note_event(self, port):
        self.note_change(port)
        for table in self.tables_of(port):
            table.event_at = min(table.event_at, trio.current_time())

    def note_stop(self, port):
        for table in self.tables_of(port):
            if trio.current_time() < table.asked_at + TABLE_TIMEOUT:
                table.asked_at = math.inf

    def tables_of(self, port):
        return [table for (owner, _), table in self.tables.items() if owner is port]

    def forget_rows(self, port):
        """They may have left the cache, so that no news can refute them any more."""
        for table in self.tables_of(port):
            table.rows.clear()

    def objection(self, port, pkey, *, needs_peers, spread):
        """Why no stale answer is allowed now, if so. `spread` is None if no tables are fetched."""
        now, table = trio.current_time(), self.tables.get((port, pkey))
        if now < self._sa_well_from or (needs_peers and now < self._peers_well_from):
            return None
        if table is None:
            return "nobody is silent"
        if spread is None:
            return "no next table will come"
        if table.refuted_at < now:
            return "another route of its table has proved wrong"
        if table.asked_at + TABLE_TIMEOUT < now:
            return "the fetch of the next table has failed"
        if max(self._changed_at[port], self._sa_well_from) + spread + RECOVERY < now:
            return "the next table is overdue"
        return None

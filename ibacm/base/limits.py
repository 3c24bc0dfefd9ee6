"""How much the daemon takes on. A subnet has at most 49,151 unicast LIDs."""

from __future__ import annotations

import attrs


@attrs.frozen
class Limits:
    clients: int = 65_536
    requests_per_client: int = 50_000
    requests: int = 131_072  # pipelined ones may take half
    short_pipeline: int = 256  # for each client, while too many answers lie unread
    unsent_bytes: int = 65_536  # for each client, before we stop reading from it
    lookups: int = 50_000
    peer_lookups: int = 50_000  # routes that we need in order to answer peers
    # Learnt rows in each of an endpoint's tables: five addresses for every port. There is as much
    # room again for what only peers and remote clients have put there. Preloads do not count.
    entries: int = 262_144

    # TCP clients on other machines have their own, smaller share.
    remote_clients: int = 1024
    remote_requests: int = 4096
    remote_lookups: int = 4096
    remote_idle_seconds: float = 60


@attrs.define(eq=False)
class Quota:
    limit: int
    used: int = 0

    def take(self) -> bool:
        if self.used >= self.limit:
            return False
        self.used += 1
        return True

    def release(self) -> None:
        self.used -= 1

"""What an endpoint's parts need to know of it: its port, partition and addresses."""

from __future__ import annotations

import attrs

from libacm.addresses import Address, Gid
from libacm.path import PathRecord

from .base.context import Context
from .base.counters import Counters
from .fabric.interface import PARTITION_MASK, Device, PortState, Target
from .fabric.sender import Sender
from .sa.client import SaClient


@attrs.define(eq=False)
class EndpointInfo:
    """Its port keeps it current, but a new LID, GID or P_Key makes a new endpoint."""

    context: Context
    device: Device
    device_name: str
    port: int
    pkey: int
    pkey_index: int
    state: PortState
    sa: SaClient
    counters: Counters
    event_at: float  # the time of the port's last event
    addresses: dict[Address, str] = attrs.Factory(dict)  # each with its text as it was written
    sender: Sender = attrs.Factory(Sender)

    def __str__(self) -> str:
        return f"{self.device_name} port {self.port} P_Key {self.pkey:#06x}"

    @property
    def is_default(self) -> bool:
        """Whether this is the partition at index 0, which the address file calls `default`."""
        return self.is_partition(self.state.pkeys[0])

    @property
    def default_source(self) -> Address:
        return min(self.addresses, key=lambda address: address.is_ip)

    def source_like(self, source: Address) -> Address:
        """Everyone who hears a request believes its source, so that must still be ours."""
        return source if source in self.addresses else self.default_source

    def is_partition(self, pkey: int) -> bool:
        """Full and limited members are in one partition."""
        return not (pkey ^ self.pkey) & PARTITION_MASK

    def path_to(
        self, gid: Gid, lid: int, *, mtu: int, rate: int, sl: int = 0, lifetime: int = 0
    ) -> bytes:
        """A record that the SA had no part in. As in C, its selectors are 0."""
        path = PathRecord(
            dgid=gid,
            sgid=self.state.gid,
            dlid=lid,
            slid=self.state.lid,
            reversible=True,
            pkey=self.pkey,
            sl=sl,
            mtu=mtu,
            rate=rate,
            packet_lifetime=lifetime,
        )
        return bytes(path)

    def target_along(self, path: PathRecord, qpn: int) -> Target:
        """Always with a GRH, from which the peer learns our GID."""
        return Target(
            path.dlid,
            qpn,
            path.sl,
            path.rate,
            path.slid & (1 << self.state.lmc) - 1,
            path.dgid,
            path.hop_limit,
            path.traffic_class,
            path.flow_label,
        )

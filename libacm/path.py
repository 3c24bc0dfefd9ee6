"""The InfiniBand path record."""

from __future__ import annotations

import errno
from typing import Any

import attrs
from construct import BitsInteger, Bytes, Flag, Int8ub, Int16ub, Int64ub, Padding

from .addresses import NO_GID, Gid
from .errors import AcmError, bad_argument
from .layout import Layout, bits, converted

MTU_BYTES = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
_OMNI_PATH_MTU_BYTES = {6: 8192, 7: 10240}
RATE_GBPS: dict[int, float] = {
    **{2: 2.5, 3: 10, 4: 30, 5: 5, 6: 20, 7: 40, 8: 60, 9: 80, 10: 120, 11: 14, 12: 56, 13: 112},
    **{14: 168, 15: 25, 16: 100, 17: 200, 18: 300, 19: 28, 20: 50, 21: 400, 22: 600, 23: 800},
    24: 1200,
}
SELECTOR_EXACTLY = 2

_QPS_RTR = 2  # pyverbs has moved its enumerations between releases

GID_FIELD = converted(Bytes(16), Gid, bytes)


def selected(name: str) -> Any:
    """Declare a 6-bit value under its 2-bit selector."""
    return bits(f"{name}_selector" / BitsInteger(2), name / BitsInteger(6))


@attrs.frozen
class PathRecord:
    """How to reach one port from another. `mtu`, `rate` and `packet_lifetime` are IBA codes."""

    service_id: int = 0
    dgid: Gid = attrs.field(default=NO_GID, converter=Gid)
    sgid: Gid = attrs.field(default=NO_GID, converter=Gid)
    dlid: int = 0
    slid: int = 0
    raw_traffic: bool = False
    flow_label: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
    reversible: bool = False
    num_paths: int = 0
    pkey: int = 0
    qos_class: int = 0
    sl: int = 0
    mtu_selector: int = 0
    mtu: int = 0
    rate_selector: int = 0
    rate: int = 0
    packet_lifetime_selector: int = 0
    packet_lifetime: int = 0
    preference: int = 0

    @classmethod
    def from_bytes(cls, data: bytes) -> PathRecord:
        """The inverse of `bytes(path)`."""
        if len(data) != PATH_RECORD.size:
            raise ValueError(f"a path record has {PATH_RECORD.size} bytes, not {len(data)}")
        return PATH_RECORD.decode(data)

    def __bytes__(self) -> bytes:
        return PATH_RECORD.encode(self)

    @property
    def mtu_bytes(self) -> int | None:
        """None if the code is unset or unknown."""
        return MTU_BYTES.get(self.mtu) or _OMNI_PATH_MTU_BYTES.get(self.mtu)

    @property
    def rate_gbps(self) -> float | None:
        """None if the code is unset or unknown."""
        return RATE_GBPS.get(self.rate)

    def to_ah_attr(self, port_num: int = 1, *, sgid_index: int = 0, grh: bool = False) -> Any:
        """A pyverbs `AHAttr` for this path, leaving by the local port `port_num`.

        It has a GRH if the path leaves the subnet or `grh` is set, as some ports require.
        """
        try:
            from pyverbs.addr import GID, AHAttr, GlobalRoute
        except ImportError as error:
            raise AcmError(
                errno.ENOSYS,
                "to_ah_attr and to_qp_attr need pyverbs; install the package python3-pyverbs",
            ) from error
        try:
            route = GlobalRoute(
                dgid=GID(self.dgid.packed.hex(":", 2)),
                flow_label=self.flow_label,
                sgid_index=sgid_index,
                hop_limit=self.hop_limit,
                traffic_class=self.traffic_class,
            )
            return AHAttr(
                dlid=self.dlid,
                sl=self.sl,
                # Right for any LMC: the port keeps the bits it needs, and has the others already.
                src_path_bits=self.slid & 0x7F,
                static_rate=self.rate,
                is_global=int(grh or self.hop_limit > 0),
                port_num=port_num,
                gr=route,
            )
        except (OverflowError, TypeError) as error:
            raise bad_argument(
                f"a port, GID index or path field is out of range: {error}"
            ) from None

    def to_qp_attr(
        self,
        port_num: int = 1,
        *,
        dest_qp_num: int = 0,
        rq_psn: int = 0,
        sq_psn: int = 0,
        pkey_index: int | None = None,
        sgid_index: int = 0,
        grh: bool = False,
        ack_delay: int = 14,
    ) -> Any:
        """A pyverbs `QPAttr` that takes an RC or UC queue pair to RTR, and on to RTS.

        `pkey_index` is the place of `pkey` in the port's table, and is needed outside the default
        partition. The ACK time-out is twice the packet lifetime, but at least `ack_delay`, the code
        for how long an adapter takes to reply.
        """
        address = self.to_ah_attr(port_num, sgid_index=sgid_index, grh=grh)
        from pyverbs.qp import QPAttr

        if self.mtu_bytes is None:
            raise bad_argument(f"the path has no MTU (its code is {self.mtu}); resolve it first")
        if pkey_index is None:
            if self.pkey not in (0, 0x7FFF, 0xFFFF):
                raise bad_argument(
                    f"give pkey_index, the place of P_Key {self.pkey:#06x} in the port's table;"
                    " pyverbs' Context.query_pkey reads that"
                )
            pkey_index = 0
        for name, value, width in (
            ("dest_qp_num", dest_qp_num, 24),
            ("rq_psn", rq_psn, 24),
            ("sq_psn", sq_psn, 24),
            ("pkey_index", pkey_index, 16),
            ("ack_delay", ack_delay, 5),
        ):
            if not isinstance(value, int) or not 0 <= value < 1 << width:
                raise bad_argument(f"{name} is from 0 to {(1 << width) - 1}, not {value!r}")
        # Verbs has no codes for Omni-Path's larger MTUs.
        made = QPAttr(qp_state=_QPS_RTR, port_num=port_num, path_mtu=min(self.mtu, max(MTU_BYTES)))
        made.ah_attr, made.pkey_index = address, pkey_index
        made.dest_qp_num, made.rq_psn, made.sq_psn = dest_qp_num, rq_psn, sq_psn
        # These codes are powers of two, so adding 1 doubles the time.
        made.timeout = min(max(self.packet_lifetime + 1, ack_delay), 31)
        made.retry_cnt = made.rnr_retry = 7  # the most
        made.min_rnr_timer = 12  # 0.64 ms; the default of 0 means 655 ms
        made.max_rd_atomic = made.max_dest_rd_atomic = 1
        return made


PATH_RECORD = Layout(
    PathRecord,
    "service_id" / Int64ub,
    "dgid" / GID_FIELD,
    "sgid" / GID_FIELD,
    "dlid" / Int16ub,
    "slid" / Int16ub,
    bits(
        "raw_traffic" / Flag,
        Padding(3),
        "flow_label" / BitsInteger(20),
        "hop_limit" / BitsInteger(8),
    ),
    "traffic_class" / Int8ub,
    bits("reversible" / Flag, "num_paths" / BitsInteger(7)),
    "pkey" / Int16ub,
    bits("qos_class" / BitsInteger(12), "sl" / BitsInteger(4)),
    selected("mtu"),
    selected("rate"),
    selected("packet_lifetime"),
    "preference" / Int8ub,
    Padding(6),
)

"""What a path is asked for by, and cached under."""

from __future__ import annotations

from typing import NamedTuple

from libacm.addresses import NO_GID, Address, AddressType, Gid

_GID_TYPE = bytes([AddressType.GID])
_LID_TYPE = bytes([AddressType.LID])


class PathParameters(NamedTuple):
    """What a path request asks for beyond its destination."""

    sgid: Gid = NO_GID
    slid: int = 0
    dgid: Gid = NO_GID  # if the request gave a DLID too
    traffic_class: int = 0
    qos_class: int = 0
    service_id: int = 0


PLAIN = PathParameters()
# Under `route_prot acm`, a peer's route from the group is kept apart from the SA's.
FROM_GROUP = PathParameters(slid=-1)


class Key(NamedTuple):
    destination: bytes  # an `Address.key`
    parameters: PathParameters = PLAIN

    @classmethod
    def for_gid(cls, gid: bytes, parameters: PathParameters = PLAIN) -> Key:
        return cls(_GID_TYPE + gid, parameters)

    @classmethod
    def for_lid(cls, lid: int, parameters: PathParameters = PLAIN) -> Key:
        return cls(_LID_TYPE + lid.to_bytes(2, "big"), parameters)

    @property
    def is_port(self) -> bool:
        """Whether it is a LID or a GID, which needs no address."""
        return self.destination[0] >= AddressType.GID

    @property
    def gid(self) -> bytes:
        """Empty unless the destination is a GID."""
        return self.destination[1:] if self.destination[:1] == _GID_TYPE else b""

    @property
    def lid(self) -> int:
        """0 unless the destination is a LID."""
        is_lid = self.destination[:1] == _LID_TYPE
        return int.from_bytes(self.destination[1:], "big") if is_lid else 0

    @property
    def address(self) -> Address:
        return Address(AddressType(self.destination[0]), self.destination[1:])

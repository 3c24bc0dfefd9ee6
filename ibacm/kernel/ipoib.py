"""IPoIB interfaces, as sysfs describes them."""

from __future__ import annotations

import errno
import socket
from pathlib import Path

import attrs

from ibacm.fabric.interface import PARTITION_MASK
from libacm.addresses import Address, AddressType, Gid

SYSFS = Path("/sys/class/net")

_INFINIBAND = 32
_LINK_ADDRESS_SIZE = 20  # flags, a QP number and the GID
_BROADCAST_PKEY = slice(8, 10)
_VANISHED = (errno.ENOENT, errno.ENODEV, errno.EINVAL)


@attrs.frozen
class Interface:
    index: int
    gid: Gid
    pkey: int

    def is_on(self, gid: Gid, pkey: int) -> bool:
        """The GUID names the port: the SM may have given it another prefix since."""
        return self.gid.packed[8:] == gid.packed[8:] and not (self.pkey ^ pkey) & PARTITION_MASK

    def is_named_by(self, ip: Address) -> bool:
        """Whether one of its addresses may stand for it, with no interface beside it.

        Of the link-local addresses, only the one made from the port's GUID is sure to be unique.
        """
        link_local = ip.type is AddressType.IPV6 and ip.data[:2] == b"\xfe\x80"
        return not link_local or ip.data[9:] == self.gid.packed[9:]


def gid_in(link_address: bytes) -> Gid | None:
    """The port that a hardware address names. None for a group, or for another kind of link."""
    if len(link_address) != _LINK_ADDRESS_SIZE:
        return None
    gid = link_address[-16:]
    return Gid(gid) if any(gid) and gid[0] != 0xFF else None


def _read_link_address(path: Path) -> bytes:
    return bytes.fromhex(path.read_text().replace(":", ""))


def _read_pkey(folder: Path) -> int:
    try:
        return int((folder / "pkey").read_text(), 16)
    except FileNotFoundError:
        # Bonds, and children made with `ip link add`, tell it only in their broadcast group.
        return int.from_bytes(_read_link_address(folder / "broadcast")[_BROADCAST_PKEY], "big")


def read_interface(index: int) -> Interface | None:
    """None if it is not IPoIB, or has gone. Raises OSError if we cannot tell."""
    try:
        folder = SYSFS / socket.if_indextoname(index)
    except OSError as error:
        if error.errno == errno.ENXIO:  # glibc reports a lack of descriptors as ENOENT
            return None
        raise
    try:
        if int((folder / "type").read_text()) != _INFINIBAND:
            return None
        gid = gid_in(_read_link_address(folder / "address"))
        pkey = _read_pkey(folder)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _VANISHED:
            return None
        raise
    return None if gid is None else Interface(index, gid, pkey)

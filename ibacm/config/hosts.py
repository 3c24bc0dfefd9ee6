"""The hosts preload file: `name-or-IP GID` lines."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import attrs

from libacm.addresses import Address, AddressType, Gid

from .lines import Report, before_comment, quoted, read_lines, split_words
from .values import name_or_ip

_RECORD_START = struct.Struct("16sBB")  # the GID, and the type and length of the address after it


@attrs.frozen(weakref_slot=False)
class HostLine:
    address: Address
    gid: Gid


@attrs.frozen
class Hosts:
    """Lines, packed. They are kept for ports that come up later: as objects, 48,000 take 17 MB."""

    _records: bytes
    _count: int

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[HostLine]:
        offset = 0
        for _ in range(self._count):
            gid, kind, length = _RECORD_START.unpack_from(self._records, offset)
            offset += _RECORD_START.size + length
            data = self._records[offset - length : offset]
            yield HostLine(Address(AddressType(kind), data), Gid(gid))


def read_hosts(report: Report) -> Hosts:
    """One entry for each address: its last. Raises `ConfigError`."""
    records: dict[bytes, bytes] = {}
    for number, text in read_lines(report):
        try:
            host = _parse(text)
        except ValueError as error:
            report.add(number, f"{error}; line ignored")
            continue
        address, gid = host.address, host.gid.packed
        earlier = records.get(address.key, gid)[: len(gid)]
        if earlier != gid:
            report.add(number, f"{address} was {Gid(earlier)} above; using {host.gid}")
        start = _RECORD_START.pack(gid, address.type, len(address.data))
        records[address.key] = start + address.data
    return Hosts(b"".join(records.values()), len(records))


def _parse(text: str) -> HostLine:
    words = split_words(text)
    if len(words) < 2:
        raise ValueError(f"expected 'name-or-IP GID', not {quoted(text)}")
    return HostLine(name_or_ip(words[0]), _port_gid(before_comment(words[1])))


def _port_gid(word: str) -> Gid:
    try:
        gid = Gid(word)
    except ValueError:
        raise ValueError(f"{quoted(word)} is not a GID, such as fe80::200:0:0:201") from None
    if gid.packed[0] == 0xFF or not any(gid.packed[8:]):
        raise ValueError(f"{gid} is not the GID of a port")
    return gid

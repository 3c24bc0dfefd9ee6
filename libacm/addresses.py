"""The ways to name a destination: LIDs, GIDs, IP addresses and names."""

from __future__ import annotations

import enum
import functools
import operator
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

import attrs

ADDRESS_SIZE = 64


class Lid(int):
    """A local identifier: a port's 16-bit address within its subnet."""

    __slots__ = ()

    def __new__(cls, value: int | str) -> Lid:
        if isinstance(value, str):
            number = int(value, 16 if value.lower().startswith("0x") else 10)
        else:
            number = operator.index(value)
        if not 0 <= number <= 0xFFFF:
            raise ValueError(f"a LID is from 0 to 65535, not {number}")
        return super().__new__(cls, number)

    def __repr__(self) -> str:
        return f"Lid({self:d})"

    def __str__(self) -> str:
        return f"{self:d}"


@functools.lru_cache(maxsize=64)  # a lookup meets its two GIDs several times, and libc is slow
def _shortest_text(packed: bytes) -> str:
    return inet_ntop(AF_INET6, packed)


class Gid(str):
    """A global identifier, from its text or its 16 bytes. It is its own shortest text."""

    __slots__ = ()

    def __new__(cls, value: object) -> Gid:
        if type(value) is cls:
            return value
        try:
            packed = value if isinstance(value, bytes) else inet_pton(AF_INET6, str(value))
            return super().__new__(cls, _shortest_text(packed))
        except (OSError, ValueError):
            raise ValueError(f"{value!r} is not a GID, such as fe80::200:0:0:201") from None

    @property
    def packed(self) -> bytes:
        """The 16 bytes, in network order."""
        return inet_pton(AF_INET6, self)

    def __bytes__(self) -> bytes:
        return self.packed

    def __repr__(self) -> str:
        return f"Gid('{self}')"


NO_GID = Gid("::")


class AddressType(enum.IntEnum):
    """As numbered on the client socket and between daemons."""

    NAME = 1
    IPV4 = 2
    IPV6 = 3
    GID = 4
    LID = 5


_SIZES = {AddressType.IPV4: 4, AddressType.IPV6: 16, AddressType.GID: 16, AddressType.LID: 2}


@attrs.frozen(weakref_slot=False)
class Address:
    """An address of any type, cut to its significant bytes. Names are equal without case."""

    type: AddressType = attrs.field(eq=False)
    data: bytes = attrs.field(eq=False)
    key: bytes = attrs.field(init=False, repr=False)

    @key.default
    def _key(self) -> bytes:
        data = self.data.lower() if self.type is AddressType.NAME else self.data
        return b"%c%b" % (self.type, data)

    @classmethod
    def from_wire(cls, type_code: int, field: bytes) -> Address:
        """Read a 64-byte address field. Raises ValueError for an unknown type."""
        kind = AddressType(type_code)
        if kind is AddressType.NAME:
            return cls(kind, field.partition(b"\0")[0])
        return cls(kind, field[: _SIZES[kind]])

    @classmethod
    def name(cls, text: str) -> Address:
        """A name, even if it looks like an IP address. Raises ValueError if it does not fit."""
        data = text.encode("utf-8", "surrogateescape")
        if not 0 < len(data) <= ADDRESS_SIZE or b"\0" in data:
            raise ValueError(f"a name has 1 to {ADDRESS_SIZE} bytes and no NUL, unlike {text!r}")
        return cls(AddressType.NAME, data)

    @classmethod
    def of(cls, value: str | int) -> Address:
        """A `Gid`, a LID, text that is an IP address, or else a name."""
        if isinstance(value, Gid):
            return cls(AddressType.GID, value.packed)
        if isinstance(value, int):
            return cls(AddressType.LID, Lid(value).to_bytes(2, "big"))
        kind, family = (AddressType.IPV6, AF_INET6) if ":" in value else (AddressType.IPV4, AF_INET)
        try:
            return cls(kind, inet_pton(family, value))
        except (OSError, ValueError):
            return cls.name(value)

    @property
    def is_ip(self) -> bool:
        return self.type in (AddressType.IPV4, AddressType.IPV6)

    @property
    def is_port_address(self) -> bool:
        """LIDs and GIDs name a port directly, so they need no address lookup."""
        return self.type in (AddressType.GID, AddressType.LID)

    def __str__(self) -> str:
        """Safe to log or print, whoever chose the bytes."""
        if self.type is AddressType.NAME:
            return printable(self.data)
        if self.type is AddressType.LID:
            return str(int.from_bytes(self.data, "big"))
        return inet_ntop(AF_INET if self.type is AddressType.IPV4 else AF_INET6, self.data)


def printable(text: str | bytes) -> str:
    """Escape whatever could move a terminal's cursor or start another line of a log."""
    if isinstance(text, bytes):
        text = text.decode("utf-8", "backslashreplace")
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

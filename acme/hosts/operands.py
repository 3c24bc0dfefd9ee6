"""What the text after `-s` and `-d` stands for, with `-f` and without."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from libacm.addresses import Address, AddressType, Gid, Lid, printable

from .hostnames import addresses_of

_LID = re.compile(r"[0-9]+|0[xX][0-9a-fA-F]+")


class Operand(NamedTuple):
    format: str  # a letter of -f
    text: str

    def __str__(self) -> str:
        return printable(self.text)

    def address(self) -> Address:
        """Raises ValueError if the text is not in the format."""
        if self.format == "n":
            return Address.name(self.text)
        if self.format == "l":
            return Address.of(Lid(self.text))
        if self.format == "g":
            return Address.of(Gid(self.text))
        if not _is_ip(self.text):
            raise ValueError(f"{self.text!r} is not an IP address")
        return Address.of(self.text)


def _is_ip(text: str) -> bool:
    try:
        return Address.of(text).type is not AddressType.NAME
    except ValueError:
        return False


def guess(text: str) -> Operand:
    return Operand("l" if _LID.fullmatch(text) else "i" if _is_ip(text) else "n", text)


def read_operands(texts: Sequence[str], given_format: str | None, timeout: float) -> list[Operand]:
    """With no format, a name that the system knows becomes its IP address, as jobs will ask."""
    if given_format:
        return [Operand(given_format, text) for text in texts]
    guesses = [guess(text) for text in texts]
    known = addresses_of((each.text for each in guesses if each.format == "n"), timeout)
    return [Operand("i", known[each.text]) if each.text in known else each for each in guesses]


def read_sources(texts: Sequence[str], given_format: str | None, timeout: float) -> list[Operand]:
    """A host's own name often maps to a loopback address, which no endpoint has: keep the name."""
    return [
        Operand("n", text) if each.text != text and re.match(r"127\.|::1$", each.text) else each
        for text, each in zip(texts, read_operands(texts, given_format, timeout))
    ]

"""The address file: `address device port pkey` lines that name this node's endpoints."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from libacm.addresses import ADDRESS_SIZE, Address

from .lines import Report, before_comment, quoted, read_lines, split_words
from .values import name_or_ip, whole_number


@attrs.frozen
class AddressLine:
    """`text` is the address as written. A `pkey` of None is index 0 of the port's table."""

    address: Address
    text: str
    device: str
    port: int
    pkey: int | None

    def __str__(self) -> str:
        pkey = "default" if self.pkey is None else f"{self.pkey:#06x}"
        return f"{self.text} {self.device} {self.port} {pkey}"


def read_addresses(report: Report, allow_ips: bool) -> tuple[AddressLine, ...]:
    """The good lines, in order and without repeats. Raises `ConfigError`."""
    found: dict[AddressLine, None] = {}
    for number, text in read_lines(report):
        try:
            found[_parse(text, allow_ips)] = None
        except ValueError as error:
            report.add(number, f"{error}; line ignored")
    return tuple(found)


def short_name(hostname: str) -> str:
    """Empty for what a machine is called before it has a name, which all others share."""
    short = hostname.partition(".")[0]
    return "" if re.fullmatch(r"localhost[46]?|\(none\)", short, re.IGNORECASE) else short


def default_addresses(
    hostname: str, ports: Sequence[tuple[str, int] | None], active: tuple[str, int] | None = None
) -> list[AddressLine]:
    """The short host name on the `active` port (else the first), and NAME-1... on every port.

    A None among the ports only uses up a number.
    """
    short = short_name(hostname)
    names = []
    for index, port in enumerate(ports, 1):
        if not (port and short):
            continue
        if port == (active or ports[0]):
            names.append((short, port))
        names.append((f"{short}-{index}", port))
    return [
        AddressLine(Address.name(name), name, *port, None)
        for name, port in names
        if 0 < len(name.encode("utf-8", "surrogateescape")) <= ADDRESS_SIZE
    ]


def _parse(text: str, allow_ips: bool) -> AddressLine:
    words = split_words(text)
    if len(words) < 4:
        raise ValueError(f"expected 'address device port pkey', not {quoted(text)}")
    name, device, port, pkey = words[:4]
    address = name_or_ip(name)
    if address.is_ip and not allow_ips:
        raise ValueError(f"the IP address {name} needs the option 'support_ips_in_addr_cfg 1'")
    if not device.isprintable():
        raise ValueError(f"{quoted(device)} is not a device name")
    return AddressLine(address, name, device, _port(port), _pkey(before_comment(pkey)))


def _port(word: str) -> int:
    try:
        return whole_number(word, 1, 254)
    except ValueError:
        raise ValueError(f"the port cannot be {quoted(word)} (valid: 1 to 254)") from None


def _pkey(word: str) -> int | None:
    if word.lower() == "default":
        return None
    if re.fullmatch("(0x)?0*[0-9a-f]{1,4}", word.lower()) and int(word, 16) & 0x7FFF:
        return int(word, 16)
    raise ValueError(
        f"the P_Key cannot be {quoted(word)} (valid: default, or hex from 1 to ffff but 8000)"
    )

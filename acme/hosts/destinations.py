"""What the destinations on a subcommand's command line stand for."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence

from libacm.addresses import Address, AddressType

from ..control import Control, Exit, Failure
from .hostlist import read_hosts
from .operands import Operand, guess, read_sources

_LINK_LOCAL = b"\xfe\x80"


def read_node_sets(arguments: Iterable[str], *, with_ports: bool = False) -> list[str]:
    """Without repeats. Each argument gives at least one."""
    try:
        return list(dict.fromkeys(read_hosts(*arguments, with_ports=with_ports)))
    except ValueError as error:
        raise Failure(error, Exit.USAGE) from None


def name_template(text: str) -> str:
    """The type of `--name`."""
    if "{}" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has no {{}} for the host, as in '{{}}-ib'")
    return text


def apply_template(template: str | None, host: str) -> str:
    """`{}` is the short host name. The domain stays, unless the template has one of its own."""
    if template is None or guess(host).format != "n":
        return host
    short, dot, domain = host.partition(".")
    return template.replace("{}", short) + ("" if "." in template else dot + domain)


def as_jobs_ask(texts: Sequence[str], control: Control) -> list[Operand]:
    """A name becomes its IP address if it has one, unless that is of the loopback interface."""
    if control.is_simulated:  # this machine's name service knows nothing of made-up hosts
        return [guess(text) for text in texts]
    return read_sources(texts, None, control.timeout)


def address_of(operand: Operand) -> Address:
    """Raises `Failure`. No job can use a link-local IPv6 address bare, so that is a GID."""
    try:
        address = operand.address()
    except ValueError as error:
        raise Failure(error, Exit.USAGE) from None
    if address.type is AddressType.IPV6 and address.data.startswith(_LINK_LOCAL):
        return Address(AddressType.GID, address.data)
    return address


def source_of(text: str | None, control: Control) -> Address | None:
    return None if text is None else address_of(as_jobs_ask([text], control)[0])


def addresses_for(texts: Sequence[str], control: Control) -> list[Address]:
    """Every address under which the cache may hold these destinations."""
    found = []
    for operand in *map(guess, texts), *as_jobs_ask(texts, control):
        found.append(address := address_of(operand))
        if address.type in (AddressType.IPV6, AddressType.GID):  # they look alike
            found += [Address(kind, address.data) for kind in (AddressType.IPV6, AddressType.GID)]
    return list(dict.fromkeys(found))

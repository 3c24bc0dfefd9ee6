"""`acme cache list`."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence

from ibacm.admin import protocol as control_protocol
from ibacm.admin.protocol import Command, Document, Row
from libacm.addresses import Address, AddressType, Gid, printable
from libacm.path import PathRecord
from libacm.wire import Status

from ..classic.resolve import path_record
from ..control import Control, Exit, Failure
from ..destinations import addresses_for
from ..nodeset import expand
from ..operands import guess
from ..subcommands import duration
from ..terminal import Style, paint, print_json, table

_HEADER = "DESTINATION", "STATE", "GID", "LID", "SL", "MTU", "GB/S", "AGE", "HITS", "ORIGIN"
_STYLES: dict[str, Style] = {
    "READY": "green",
    "SUSPECT": "yellow",
    "EXPIRED": "dim",
    "FAILED": "red",
}
_ERRORS: dict[int, str] = {Status.ENODATA: "no path", Status.ETIMEDOUT: "timed out"}
# To a shell `[10-12]` is one digit from 0 to 2, which nobody means.
_NODE_SET = re.compile(r",|\[[0-9]{2,}-|-[0-9]{2,}\]")
_WILDCARD = re.compile(r"[*?\[]")

_Wanted = Callable[[Address, Row], bool]


def _everything(address: Address, row: Row) -> bool:
    return True


def fetch_entries(control: Control, addresses: Sequence[Address] = ()) -> list[Document]:
    return _decode(control.ask_in_parts(Command.LIST, addresses)[:-1], _everything)


def addresses_matching(globs: Sequence[str], control: Control) -> list[Address]:
    """Those of the entries that `list` would show for any of these."""
    matchers = [_matcher(glob, control) for glob in globs]
    parts = control.ask_in_parts(Command.LIST)[:-1] if globs else []
    rows = (Row._make(entry) for part in parts for entry in part["entries"])
    return [
        address
        for row in rows
        for address in [control_protocol.address_of(row.key)]
        if any(wanted(address, row) for wanted in matchers)
    ]


def list_entries(control: Control, arguments: argparse.Namespace) -> int:
    # The pattern is applied here, so that a costly one costs only its owner.
    parts = control.ask_in_parts(Command.LIST)[:-1]
    wanted = _matcher(arguments.glob, control) if arguments.glob else _everything
    entries = _decode(parts, wanted)
    if arguments.json:
        print_json(entries)
    elif not entries:
        print(f"no entry matches {printable(arguments.glob)}" if arguments.glob else "no entries")
    elif len({_place(part["endpoint"]) for part in parts}) == 1:
        print(table(_HEADER, map(_cells, entries)))
    else:
        print(table([*_HEADER, "ENDPOINT"], ([*_cells(each), _place(each)] for each in entries)))
    return 0


def _matcher(glob: str, control: Control) -> _Wanted:
    patterns = [glob]
    if _NODE_SET.search(glob):
        with contextlib.suppress(ValueError):
            patterns = expand(glob)
    plain = [pattern for pattern in patterns if not _WILDCARD.search(pattern)]
    wild = [fnmatch.translate(pattern) for pattern in patterns if _WILDCARD.search(pattern)]
    try:
        expression = re.compile("|".join(wild) or "(?!)", re.IGNORECASE)
    except re.error as error:  # a range such as [z-a], before Python 3.10
        raise Failure(f"{glob!r} is not a pattern: {error.msg}", Exit.USAGE) from None
    exact = set(addresses_for(list(filter(_is_address, plain)), control))
    names_ports = any(address.is_port_address for address in exact)

    def wanted(address: Address, row: Row) -> bool:
        if address in exact or expression.match(str(address)):
            return True
        return names_ports and not exact.isdisjoint(_leads_to(row))

    return wanted


def _is_address(text: str) -> bool:
    """What is no address is in no cache."""
    try:
        guess(text).address()
    except ValueError:
        return False
    return True


def _leads_to(row: Row) -> Iterator[Address]:
    if row.gid:
        yield Address.of(Gid(row.gid))
    if row.path:
        yield Address.of(PathRecord.from_bytes(bytes.fromhex(row.path)).dlid)


def _decode(parts: Sequence[Document], wanted: _Wanted) -> list[Document]:
    """In the daemon's order of endpoints, and within each as people sort."""
    places: dict[str, int] = {}
    found = []
    for part in parts:
        place = places.setdefault(_place(part["endpoint"]), len(places))
        for row in map(Row._make, part["entries"]):
            address = control_protocol.address_of(row.key)
            if wanted(address, row):
                found.append(((place, *_rank(address)), _entry(address, row, part["endpoint"])))
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def _rank(address: Address) -> tuple[int, bytes]:
    if address.type is AddressType.NAME:
        return address.type, re.sub(rb"[0-9]+", lambda digits: digits[0].zfill(20), address.data)
    return address.type, address.data


def _entry(address: Address, row: Row, endpoint: Document) -> Document:
    path = path_record(PathRecord.from_bytes(bytes.fromhex(row.path))) if row.path else None
    return {
        "destination": str(address),
        "type": address.type.name.lower(),
        "variant": row.variant,
        **endpoint,
        "state": row.state,
        "gid": row.gid,
        "path": path,
        "age_seconds": row.age,
        "hits": row.hits,
        "address_origin": row.address_origin,
        "route_origin": row.route_origin,
        "error": _ERRORS.get(row.failure, f"status {row.failure}") if row.failure else None,
    }


def _place(endpoint: Document) -> str:
    return f"{printable(endpoint['device'])}/{endpoint['port']}/{endpoint['pkey']:#06x}"


def _cells(entry: Document) -> list[object]:
    path, state, age = entry["path"] or {}, entry["state"], entry["age_seconds"]
    variant = ",".join(f"{name}={value}" for name, value in entry["variant"].items())
    origins = dict.fromkeys(filter(None, [entry["address_origin"], entry["route_origin"]]))
    return [
        entry["destination"] + (f"({variant})" if variant else ""),
        paint(state, _STYLES[state]) if state in _STYLES else state,
        entry["gid"] or "-",
        path.get("dlid", "-"),
        path.get("sl", "-"),
        path.get("mtu_bytes") or "-",
        path.get("rate_gbps") or "-",
        "-" if age is None else duration(age),
        entry["hits"],
        entry["error"] or ", ".join(origins) or "-",
    ]

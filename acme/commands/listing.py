"""`acme cache list`. A cache may have a million rows, so they are never all in memory."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import itertools
import json
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import NamedTuple

from ibacm.admin import protocol as control_protocol
from ibacm.admin.protocol import Document, Row
from ibacm.admin.schema import EndpointId, EndpointStatus, to_json
from libacm.addresses import Address, AddressType, Gid, printable
from libacm.path import PathRecord
from libacm.wire import Status

from ..classic.resolve import path_record
from ..control import Control, Exit, Failure
from ..hosts.destinations import addresses_for
from ..hosts.nodeset import expand
from ..hosts.operands import guess
from ..sorting import natural_order, sort_on_disk
from ..subcommands import describe_source, duration
from ..terminal import Columns, Style, paint, print_json

_HEADER = [
    *["DESTINATION", "STATE", "GID", "LID", "SL", "MTU", "GB/S", "AGE", "HITS", "ORIGIN"],
    "ENDPOINT",
]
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


class _Entry(NamedTuple):
    sort_key: bytes
    endpoint: EndpointId
    address: Address
    path: PathRecord | None
    row: Row


def _everything(address: Address, row: Row) -> bool:
    return True


def addresses_matching(globs: Sequence[str], control: Control) -> list[Address]:
    """The addresses of the entries that `list` would show for any of these patterns."""
    matchers = [_matcher(glob, control) for glob in globs]
    return [
        address
        for _, row in (control.listing() if globs else ())
        for address in [control_protocol.address_of(row.key)]
        if any(wanted(address, row) for wanted in matchers)
    ]


def list_entries(control: Control, arguments: argparse.Namespace) -> int:
    if arguments.sources:
        _print_sources(control.status().endpoints, arguments.json)
        return 0
    # acme applies the pattern, so that a costly one does not slow the daemon.
    wanted = _matcher(arguments.glob, control) if arguments.glob else _everything
    endpoints: dict[EndpointId, int] = {}
    entries = _entries(control.listing(), wanted, endpoints)
    if arguments.json:
        _print_json_array(_sorted_records(entries))
        return 0
    if not _print_table(entries, endpoints):
        print(f"no entry matches {printable(arguments.glob)}" if arguments.glob else "no entries")
    sys.stdout.flush()
    for line in _source_lines(control.status().endpoints):
        print(line, file=sys.stderr)  # to scripts, each line of the output is an entry
    return 0


def _print_sources(endpoints: Sequence[EndpointStatus], as_json: bool) -> None:
    if as_json:
        pairs = [(each, source) for each in endpoints for source in each.sources]
        print_json([{**_endpoint_record(each), **to_json(source)} for each, source in pairs])
    else:
        print("\n".join(_source_lines(endpoints)) or "no table and no preload file")


def _source_lines(endpoints: Sequence[EndpointStatus]) -> Iterator[str]:
    for endpoint in endpoints:
        for source in endpoint.sources:
            yield printable(f"{endpoint.name}: {source.kind}: {describe_source(source)}")


def _print_json_array(entries: Iterable[Document]) -> None:
    """The same text as `print_json`, an entry at a time."""
    encode, opening = json.JSONEncoder(indent=2).encode, "["
    for entry in entries:
        print(opening, encode(entry).replace("\n", "\n  "), sep="\n  ", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _print_table(entries: Iterable[_Entry], endpoints: Sized) -> bool:
    """Prints nothing, and returns False, if there are no entries."""
    columns = Columns(_HEADER)

    def measured() -> Iterator[tuple[bytes, list[str]]]:
        for entry in entries:
            columns.measure(cells := _cells(entry))
            yield entry.sort_key, cells

    rows = sort_on_disk(measured())
    if not (first := next(rows, None)):
        return False
    shown = len(_HEADER) - (len(endpoints) == 1)  # one endpoint needs no column
    for row in itertools.chain([columns.header, first], rows):
        print(columns.format(row[:shown]))
    return True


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


def _entries(
    rows: Iterable[tuple[EndpointId, Row]], wanted: _Wanted, endpoints: dict[EndpointId, int]
) -> Iterator[_Entry]:
    """`endpoints` is filled in, numbered in the daemon's order."""
    for endpoint, row in rows:
        number = endpoints.setdefault(endpoint, len(endpoints))
        address = control_protocol.address_of(row.key)
        if wanted(address, row):
            data = natural_order(address.data) if address.type is AddressType.NAME else address.data
            path = PathRecord.from_bytes(bytes.fromhex(row.path)) if row.path else None
            yield _Entry(
                struct.pack(">IB", number, address.type) + data, endpoint, address, path, row
            )


def _sorted_records(entries: Iterable[_Entry]) -> Iterator[Document]:
    return sort_on_disk((entry.sort_key, _record(entry)) for entry in entries)


def _error(row: Row) -> str | None:
    return _ERRORS.get(row.failure, f"status {row.failure}") if row.failure else None


def _record(entry: _Entry) -> Document:
    _, endpoint, address, path, row = entry
    return {
        "destination": str(address),
        "type": address.type.name.lower(),
        "variant": row.variant,
        **_endpoint_record(endpoint),
        "state": row.state,
        "gid": row.gid,
        "path": path and path_record(path),
        "age_seconds": row.age,
        "hits": row.hits,
        "address_origin": row.address_origin,
        "route_origin": row.route_origin,
        "error": _error(row),
    }


def _endpoint_record(endpoint: EndpointId) -> Document:
    return {"device": endpoint.device, "port": endpoint.port, "pkey": endpoint.pkey}


def _cells(entry: _Entry) -> list[str]:
    _, endpoint, address, path, row = entry
    variant = ",".join(f"{name}={value}" for name, value in row.variant.items())
    origins = dict.fromkeys(filter(None, [row.address_origin, row.route_origin]))
    route = (path.dlid, path.sl, path.mtu_bytes or "-", path.rate_gbps or "-") if path else "----"
    return [
        f"{address}({variant})" if variant else str(address),
        paint(row.state, _STYLES[row.state]) if row.state in _STYLES else row.state,
        row.gid or "-",
        *map(str, route),
        "-" if row.age is None else duration(row.age),
        str(row.hits),
        _error(row) or ", ".join(origins) or "-",
        f"{printable(endpoint.device)}/{endpoint.port}/{endpoint.pkey:#06x}",
    ]

"""`acme cache list`. A cache may have a million rows, so they are never all in memory."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import itertools
import json
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

from ibacm.admin import protocol as control_protocol
from ibacm.admin.protocol import Document, Row
from ibacm.admin.schema import EndpointId, EndpointStatus, Source, to_json
from libacm.addresses import Address, AddressType, Gid, printable
from libacm.path import PathRecord
from libacm.wire import Status

from ..classic.resolve import path_record
from ..control import Control, Exit, Failure
from ..destinations import addresses_for
from ..nodeset import expand
from ..operands import guess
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


def _everything(address: Address, row: Row) -> bool:
    return True


def fetch_entries(control: Control, addresses: Sequence[Address]) -> list[Document]:
    """For a few addresses: the entries that `list --json` would print."""
    return list(sort_on_disk(_entries(control.listing(addresses), _everything, {})))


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
        _print_json_array(sort_on_disk(entries))
        return 0
    if not _print_table(entries, endpoints):
        print(f"no entry matches {printable(arguments.glob)}" if arguments.glob else "no entries")
    sys.stdout.flush()
    for line in _source_lines(control.status().endpoints):
        print(line, file=sys.stderr)  # to scripts, each line of the output is an entry
    return 0


def _print_sources(endpoints: Sequence[EndpointStatus], as_json: bool) -> None:
    if as_json:
        print_json([_source_record(each, source) for each in endpoints for source in each.sources])
    else:
        print("\n".join(_source_lines(endpoints)) or "no table and no preload file")


def _source_record(endpoint: EndpointId, source: Source) -> Document:
    return {
        "device": endpoint.device,
        "port": endpoint.port,
        "pkey": endpoint.pkey,
        **to_json(source),
    }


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


def _print_table(entries: Iterable[tuple[bytes, Document]], endpoints: Sized) -> bool:
    """Prints nothing, and returns False, if there are no entries."""
    columns = Columns(_HEADER)

    def measured() -> Iterator[tuple[bytes, list[str]]]:
        for key, entry in entries:
            columns.measure(cells := _cells(entry))
            yield key, cells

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
) -> Iterator[tuple[bytes, Document]]:
    """Each with its sort key. `endpoints` is filled in, numbered in the daemon's order."""
    for endpoint, row in rows:
        number = endpoints.setdefault(endpoint, len(endpoints))
        address = control_protocol.address_of(row.key)
        if wanted(address, row):
            data = natural_order(address.data) if address.type is AddressType.NAME else address.data
            yield struct.pack(">IB", number, address.type) + data, _entry(address, row, endpoint)


@functools.lru_cache(1024)  # a port's addresses share one path
def _path(record: str) -> Document:
    return path_record(PathRecord.from_bytes(bytes.fromhex(record)))


def _entry(address: Address, row: Row, endpoint: EndpointId) -> Document:
    return {
        "destination": str(address),
        "type": address.type.name.lower(),
        "variant": row.variant,
        "device": endpoint.device,
        "port": endpoint.port,
        "pkey": endpoint.pkey,
        "state": row.state,
        "gid": row.gid,
        "path": _path(row.path) if row.path else None,
        "age_seconds": row.age,
        "hits": row.hits,
        "address_origin": row.address_origin,
        "route_origin": row.route_origin,
        "error": _ERRORS.get(row.failure, f"status {row.failure}") if row.failure else None,
    }


def _cells(entry: Document) -> list[str]:
    path, state, age = entry["path"] or {}, entry["state"], entry["age_seconds"]
    variant = ",".join(f"{name}={value}" for name, value in entry["variant"].items())
    origins = dict.fromkeys(filter(None, [entry["address_origin"], entry["route_origin"]]))
    cells = [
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
        f"{printable(entry['device'])}/{entry['port']}/{entry['pkey']:#06x}",
    ]
    return [str(cell) for cell in cells]

"""The route preload file, as OpenSM's dump_pr plug-in writes it.

It has a block for each port, with a row for each LID: N squared lines, of which we need one
block and the headers. Only headers hold a comma, so the reader leaps from comma to comma and
splits nothing into lines but the block it wants.

The plug-in empties the file and writes it again, so a reader may get any prefix. That shows as
rows whose LID has no header, as a block that stops early, or as a last line that is cut.
"""

from __future__ import annotations

import os
import re

import attrs

from libacm.path import MTU_BYTES, RATE_GBPS

from .lines import ConfigError, Problem, Report, content, quoted, read_chunks

MAX_ROUTE_FILE_SIZE = 64 << 30  # a full subnet of 49,151 LIDs makes 54 GiB

_LAST_UNICAST_LID = 0xBFFF
_MAX_KNOWN_ROWS = 100_000
_LID = r"(0x[0-9a-f]{1,8}|[0-9]{1,8})"
_NODE_TYPE = re.compile(r"channel|switch|router", re.IGNORECASE)
_HEADER = re.compile(
    rf"(channel\s+adapter|switch|router)\s+(?:0x)?([0-9a-f]{{1,16}})\s*,\s*base\s+lid\s+{_LID}"
    r"\s*(?:,|#|$)",
    re.IGNORECASE,
)
_FIELD = r"\s*:\s*([0-9]{1,3})"
_ROW = re.compile(rf"{_LID}(?:\s*:\s*unreachable|{_FIELD * 3})\s*(?:#.*)?", re.IGNORECASE)


@attrs.frozen(weakref_slot=False)
class RouteRow:
    """The route to one port. `mtu` and `rate` are path-record codes."""

    lid: int
    guid: int
    sl: int
    mtu: int
    rate: int


@attrs.frozen
class RouteBlock:
    rows: tuple[RouteRow, ...] = ()
    problems: tuple[Problem, ...] = ()


class _Unusable(Exception):
    """The file as a whole cannot be trusted."""


def read_routes(path: str, guid: int, lid: int) -> RouteBlock:
    """The routes from the port with this GUID and base LID. Blocks, and never raises."""
    try:
        # Counting lines costs more than all the rest, so it waits for a problem to report.
        block = _Reader(path, (guid, lid), count_lines=False).read()
        if any(problem.line for problem in block.problems):
            return _Reader(path, (guid, lid), count_lines=True).read()
    except ConfigError as error:
        return RouteBlock(problems=(error.problem,))
    return block


def check_routes(path: str) -> tuple[Problem, ...]:
    """The problems that any port of the subnet would meet."""
    try:
        return _Reader(path, None, count_lines=True).read().problems
    except ConfigError as error:
        return (error.problem,)


class _Reader:
    """One pass over the file, into the block of `wanted` (GUID, LID), or into all with None."""

    def __init__(self, path: str, wanted: tuple[int, int] | None, count_lines: bool) -> None:
        self._report = Report(path)
        self._wanted = wanted
        self._count_lines = count_lines
        self._line = 0  # the number of the line last read
        self._guids: dict[int, int | None] = {}  # by base LID; None if two ports claim it
        self._adapter_lids: set[int] = set()
        self._bad_headers = 0
        self._inside = False
        self._found = False
        self._routes: dict[int, tuple[int, ...]] = {}  # by LID; empty if there is no route
        self._known_rows: dict[str, tuple[int, tuple[int, ...]]] = {}  # blocks repeat each other
        self._closed = False  # by the blank line that the plug-in puts after each block
        self._unterminated = ""

    def read(self) -> RouteBlock:
        path = self._report.file
        before = _version(path)
        for chunk in read_chunks(path, MAX_ROUTE_FILE_SIZE):
            self._scan(chunk)
        try:
            if _version(path) != before:
                raise _Unusable("half-written: it changed while it was read")
            self._check_ending()
            self._check_found()
            self._check_headers()
        except _Unusable as error:
            verdict = Problem(path, 0, f"{error}; routes will come from the SA")
            return RouteBlock(problems=(*self._report.problems, verdict))
        rows = tuple(
            RouteRow(lid, guid, *route)
            for lid, route in self._routes.items()
            if route and (guid := self._guids.get(lid))
        )
        return RouteBlock(rows, self._report.problems)

    def _scan(self, chunk: str) -> None:
        position = 0
        while position < len(chunk):
            if self._wanted and not self._inside:
                comma = chunk.find(",", position)
                start = len(chunk) if comma < 0 else chunk.rfind("\n", 0, comma) + 1
                if self._count_lines:
                    self._line += chunk.count("\n", position, start)
                position = start
                if comma < 0:
                    break
            end = chunk.find("\n", position) + 1 or len(chunk)
            self._line += 1
            line = chunk[position:end].rstrip("\n")
            self._closed = not line
            self._take(line)
            position = end
        self._unterminated = chunk[chunk.rfind("\n") + 1 :]

    def _take(self, line: str) -> None:
        if self._inside and (row := self._known_rows.get(line)):
            self._add_row(*row)
            return
        text = content(line, self._line, self._report)
        if not text:
            return
        if _NODE_TYPE.match(text):
            self._take_header(text)
        elif self._inside:
            self._take_row(line, text)
        elif not self._guids and not self._bad_headers:
            self._report.add(self._line, f"expected a port's header, not {quoted(text)}; ignored")

    def _take_header(self, text: str) -> None:
        self._inside = False
        header = _HEADER.match(text)
        if not header or (lid := _number(header[3])) > _LAST_UNICAST_LID:
            self._bad_headers += 1
            self._report.add(
                self._line,
                f"expected 'Channel Adapter GUID, base LID N', not {quoted(text)}; block ignored",
            )
            return
        guid = int(header[2], 16)
        if lid and self._guids.setdefault(lid, guid) != guid:
            self._guids[lid] = None
            self._report.add(self._line, f"two ports have LID {lid}; routes to it are ignored")
        if header[1][0] in "Cc":
            self._adapter_lids.add(lid)
        if self._wanted in (None, (guid, lid)):
            self._inside = self._found = True
            self._routes = {}

    def _take_row(self, line: str, text: str) -> None:
        try:
            lid, route = _parse_row(text)
        except ValueError as error:
            self._report.add(self._line, f"{error}; line ignored")
            # A header that is damaged past recognition still ends the block.
            if "base lid" in text.lower():
                self._inside = False
                self._bad_headers += 1
            elif row := re.match(_LID + r"\s*:", text, re.IGNORECASE):
                self._routes.setdefault(_number(row[1]), ())
            return
        if not self._wanted and len(self._known_rows) < _MAX_KNOWN_ROWS:
            self._known_rows[line] = lid, route
        self._add_row(lid, route)

    def _add_row(self, lid: int, route: tuple[int, ...]) -> None:
        if self._routes.setdefault(lid, route) != route:
            self._routes[lid] = ()
            self._report.add(self._line, f"LID {lid} has two different rows; both are ignored")

    def _check_ending(self) -> None:
        last = content(self._unterminated, 0, Report(""))
        header = _HEADER.match(last)
        if last and not (_ROW.fullmatch(last) or (header and header[0].endswith(","))):
            raise _Unusable("half-written: its last line is cut short")
        if self._closed or not self._inside:
            return
        if max(self._routes, default=0) < max(self._adapter_lids, default=0):
            raise _Unusable("half-written: its last block stops early")
        # Rate codes have up to two digits, and the plug-in pads them.
        if re.search(r":\s*[12]$", self._unterminated):
            raise _Unusable("half-written: its last rate may be cut short")

    def _check_found(self) -> None:
        if self._found:
            return
        if not self._wanted or not self._guids:
            raise _Unusable("half-written, or not a route file: it has no block")
        guid, lid = self._wanted
        for listed_lid, listed_guid in self._guids.items():
            if listed_guid == guid:
                raise _Unusable(f"out of date: port {guid:#018x} has LID {lid}, not {listed_lid}")
        raise _Unusable(f"half-written or out of date: no block for port {guid:#018x}, LID {lid}")

    def _check_headers(self) -> None:
        span = self._lids_per_port()
        orphans = [
            lid
            for lid, route in self._routes.items()
            if route and lid not in self._guids and lid - lid % span not in self._guids
        ]
        if len(orphans) > self._bad_headers * span:
            raise _Unusable(f"half-written: LID {orphans[0]} has a row but no block")

    def _lids_per_port(self) -> int:
        """With an LMC, ports have further LIDs with a row but no header.

        The file does not give the LMC, so this guess only excuses such rows and never uses them.
        """
        bases = self._adapter_lids
        for span in 128, 64, 32, 16, 8, 4, 2:
            if bases and all(lid % span == 0 and lid + span - 1 in self._routes for lid in bases):
                return span
        return 1


def _parse_row(text: str) -> tuple[int, tuple[int, ...]]:
    row = _ROW.fullmatch(text)
    if not row:
        raise ValueError(f"expected 'LID : SL : MTU : RATE', not {quoted(text)}")
    lid = _number(row[1])
    if not 0 < lid <= _LAST_UNICAST_LID:
        raise ValueError(f"{row[1]} is not a unicast LID")
    if row[2] is None:
        return lid, ()
    sl, mtu, rate = int(row[2]), int(row[3]), int(row[4])
    for name, value, valid in (
        ("SL", sl, range(16)),
        ("MTU", mtu, MTU_BYTES),
        ("rate", rate, RATE_GBPS),
    ):
        if value not in valid:
            raise ValueError(f"the {name} cannot be {value} (valid: {min(valid)} to {max(valid)})")
    return lid, (sl, mtu, rate)


def _number(text: str) -> int:
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns

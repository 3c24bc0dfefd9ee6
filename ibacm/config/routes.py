"""The route preload file, as OpenSM's dump_pr plug-in writes it.

It has a block for each port, with a row for each LID: N squared lines, of which we need one
block and the headers. Only headers hold a comma, so the reader searches for commas, and splits
only the wanted block into lines.

The plug-in empties the file and writes it again, so a reader may get any prefix. That shows as
rows whose LID has no header, as a block that stops early, or as a last line that is cut.
"""

from __future__ import annotations

import functools
import os
import re
from array import array
from itertools import compress

import attrs

from libacm.path import MTU_BYTES, RATE_GBPS

from .lines import ConfigError, Problem, Report, content, quoted, read_chunks

MAX_ROUTE_FILE_SIZE = 64 << 30  # a full subnet of 49,151 LIDs makes 54 GiB

_LAST_UNICAST_LID = 0xBFFF
_LIDS = range(_LAST_UNICAST_LID + 1)
_NO_ROUTE = 1  # in place of a row's parameters, which are always larger
_LID = r"(0x[0-9a-f]{1,8}|[0-9]{1,8})"
_NODE_TYPE = re.compile(r"channel|switch|router", re.IGNORECASE)
_HEADER = re.compile(
    rf"(channel\s+adapter|switch|router)\s+(?:0x)?([0-9a-f]{{1,16}})\s*,\s*base\s+lid\s+{_LID}"
    r"\s*(?:,|#|$)",
    re.IGNORECASE,
)
_ROW_START = re.compile(_LID + r"\s*:", re.IGNORECASE)
_FIELD = r"\s*:\s*([0-9]{1,3})"
_ROW = re.compile(rf"{_LID}(?:\s*:\s*unreachable|{_FIELD * 3})\s*(?:#.*)?", re.IGNORECASE)
# Lines exactly as the plug-in writes them take a shorter way, a run at a time.
_PLAIN_HEADER = re.compile(
    r"(Channel Adapter|Switch) 0x([0-9a-f]{16}), base LID ([0-9]{1,5}), .{0,200}\n"
    r"(?:# LID  : SL : MTU : RATE\n)?(\n?)"
)
_PLAIN_ROWS = re.compile(r"(?:0x[0-9AB][0-9A-F]{3} :(?:[ :0-9]{1,40}| UNREACHABLE)\n)+")


@attrs.frozen
class RouteBlock:
    """One port's routes as columns, sorted by base LID.

    Each of `parameters` is `sl << 16 | mtu << 8 | rate`, in path-record codes.
    """

    lids: array[int] = attrs.Factory(lambda: array("H"))
    guids: array[int] = attrs.Factory(lambda: array("Q"))
    parameters: array[int] = attrs.Factory(lambda: array("I"))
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
        # Tables indexed by LID take a tenth of the memory of dictionaries.
        self._has_header = bytearray(len(_LIDS))
        self._is_adapter = bytearray(len(_LIDS))
        self._guids = array("Q", [0]) * len(_LIDS)  # 0 also if two ports claim the LID
        self._routes = array("I", [0]) * len(_LIDS)  # 0 if the block has no row
        self._headers = self._bad_headers = 0
        self._inside = False
        self._found = False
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
        usable = [route > _NO_ROUTE and guid > 0 for route, guid in zip(self._routes, self._guids)]
        return RouteBlock(
            array("H", compress(_LIDS, usable)),
            array("Q", compress(self._guids, usable)),
            array("I", compress(self._routes, usable)),
            self._report.problems,
        )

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
            position = self._take_plain(chunk, position) or self._take_line(chunk, position)
        self._unterminated = chunk[chunk.rfind("\n") + 1 :]

    def _take_plain(self, chunk: str, position: int) -> int:
        """Take a run of rows or of headers. Returns where it ends, or 0 if there is none."""
        if self._inside and (rows := _PLAIN_ROWS.match(chunk, position)):
            routes = self._routes
            for line in rows[0].splitlines():
                self._line += 1
                lid, route = int(line[:6], 16), _plain_route(line[6:])
                if lid and route and not routes[lid]:
                    routes[lid] = route
                else:
                    self._take_row(line.strip())
            self._closed = False
            return rows.end()
        end = 0
        while header := _PLAIN_HEADER.match(chunk, end or position):
            kind, guid, digits, blank_line = header.groups()
            if (lid := int(digits)) > _LAST_UNICAST_LID:
                break
            self._line += 1
            self._add_port(int(guid, 16), lid, kind != "Switch")
            if self._count_lines:
                self._line += header[0].count("\n") - 1
            self._closed, end = bool(blank_line), header.end()
        return end

    def _take_line(self, chunk: str, position: int) -> int:
        """Take one line of any form. Returns where it ends."""
        end = chunk.find("\n", position) + 1 or len(chunk)
        line = chunk[position:end].rstrip("\n")
        self._line += 1
        self._closed = not line
        text = content(line, self._line, self._report)
        if _NODE_TYPE.match(text):
            self._take_header(text)
        elif text and self._inside:
            self._take_row(text)
        elif text and not self._headers and not self._bad_headers:
            self._report.add(self._line, f"expected a port's header, not {quoted(text)}; ignored")
        return end

    def _take_header(self, text: str) -> None:
        header = _HEADER.match(text)
        if header and (lid := _number(header[3])) <= _LAST_UNICAST_LID:
            self._add_port(int(header[2], 16), lid, header[1][0] in "Cc")
            return
        self._inside = False
        self._bad_headers += 1
        self._report.add(
            self._line,
            f"expected 'Channel Adapter GUID, base LID N', not {quoted(text)}; block ignored",
        )

    def _add_port(self, guid: int, lid: int, is_adapter: bool) -> None:
        self._headers += 1
        if lid and not self._has_header[lid]:
            self._has_header[lid], self._is_adapter[lid], self._guids[lid] = True, is_adapter, guid
        elif lid and self._guids[lid] != guid:
            self._guids[lid] = 0
            self._report.add(self._line, f"two ports have LID {lid}; routes to it are ignored")
        self._inside = self._wanted is None or self._wanted == (guid, lid)
        if self._inside:
            self._found = True
            self._routes = array("I", [0]) * len(_LIDS)

    def _take_row(self, text: str) -> None:
        try:
            lid, route = _parse_row(text)
        except ValueError as error:
            self._report.add(self._line, f"{error}; line ignored")
            # A header that is damaged past recognition still ends the block.
            if "base lid" in text.lower():
                self._inside = False
                self._bad_headers += 1
            elif (row := _ROW_START.match(text)) and (lid := _number(row[1])) in _LIDS:
                self._routes[lid] = self._routes[lid] or _NO_ROUTE
            return
        if self._routes[lid] not in (0, route):
            route = _NO_ROUTE
            self._report.add(self._line, f"LID {lid} has two different rows; both are ignored")
        self._routes[lid] = route

    def _check_ending(self) -> None:
        last = content(self._unterminated, 0, Report(""))
        header = _HEADER.match(last)
        if last and not (_ROW.fullmatch(last) or (header and header[0].endswith(","))):
            raise _Unusable("half-written: its last line is cut short")
        if self._closed or not self._inside:
            return
        if max(compress(_LIDS, self._routes), default=0) < self._is_adapter.rfind(True):
            raise _Unusable("half-written: its last block stops early")
        # Rate codes have up to two digits, and the plug-in pads them.
        if re.search(r":\s*[12]$", self._unterminated):
            raise _Unusable("half-written: its last rate may be cut short")

    def _check_found(self) -> None:
        if self._found:
            return
        if not self._wanted or not self._headers:
            raise _Unusable("half-written, or not a route file: it has no block")
        guid, lid = self._wanted
        if guid in self._guids:
            listed = self._guids.index(guid)
            raise _Unusable(f"out of date: port {guid:#018x} has LID {lid}, not {listed}")
        raise _Unusable(f"half-written or out of date: no block for port {guid:#018x}, LID {lid}")

    def _check_headers(self) -> None:
        span, has_header = self._lids_per_port(), self._has_header
        orphans = [
            lid
            for lid, route in enumerate(self._routes)
            if not has_header[lid] and route > _NO_ROUTE and not has_header[lid - lid % span]
        ]
        if len(orphans) > self._bad_headers * span:
            raise _Unusable(f"half-written: LID {orphans[0]} has a row but no block")

    def _lids_per_port(self) -> int:
        """With an LMC, ports have further LIDs with a row but no header.

        The file does not give the LMC, so this guess only excuses such rows and never uses them.
        """
        bases = array("H", compress(_LIDS, self._is_adapter))
        for span in 128, 64, 32, 16, 8, 4, 2:
            if bases and all(lid % span == 0 and self._routes[lid + span - 1] for lid in bases):
                return span
        return 1


@functools.lru_cache(maxsize=256)  # a subnet has few distinct routes
def _plain_route(after_lid: str) -> int:
    """The parameters in the rest of a row, or 0 if they are bad."""
    try:
        return _parse_row("1" + after_lid)[1]
    except ValueError:
        return 0


def _parse_row(text: str) -> tuple[int, int]:
    row = _ROW.fullmatch(text)
    if not row:
        raise ValueError(f"expected 'LID : SL : MTU : RATE', not {quoted(text)}")
    lid = _number(row[1])
    if not 0 < lid <= _LAST_UNICAST_LID:
        raise ValueError(f"{row[1]} is not a unicast LID")
    if row[2] is None:
        return lid, _NO_ROUTE
    sl, mtu, rate = int(row[2]), int(row[3]), int(row[4])
    for name, value, valid in (
        ("SL", sl, range(16)),
        ("MTU", mtu, MTU_BYTES),
        ("rate", rate, RATE_GBPS),
    ):
        if value not in valid:
            raise ValueError(f"the {name} cannot be {value} (valid: {min(valid)} to {max(valid)})")
    return lid, sl << 16 | mtu << 8 | rate


def _number(text: str) -> int:
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns

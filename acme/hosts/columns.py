"""Which words of a host file name hosts, in the layouts that cluster tools write."""

from __future__ import annotations

import csv
import ipaddress
import re
from collections.abc import Iterator, Mapping

from ibacm.config.lines import quoted

from .nodeset import split

_ADVICE = "give one host or node set on each line"
_DELIMITER = "[,;|\t]"
_TITLE = re.compile(r"node_?list|node_?name|host[_ ]?names?", re.IGNORECASE)
_SHORT_TITLE = re.compile(r"hosts?|v?node|name", re.IGNORECASE)  # alone, these may be hosts
# A rule under the titles, the date above `sinfo -l`, qhost's summary, an empty partition, Slurm's
# defaults, and Excel's note of the delimiter.
_NO_HOST = re.compile(
    r"-{3}[-\s]*|\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}|global(\s+-)+|.*\s0\s+n/a"
    r"|NodeName=DEFAULT\s.*|sep=.?"
)
_EMPTY_OR_TOTAL = re.compile(r'[,;|"\s]*(totals?[,;|:"\s].*)?', re.IGNORECASE)
_ONE_FIELD = re.compile(
    r"(?:NodeName=|rank\s+\d+\s*=\s*"  # slurm.conf, and Open MPI's rank file
    r"|\S+\s+(?:up|down|drain|inact)\s+(?:infinite|[\d:-]+)\s+\d+\s+[a-z]\S*\s+)"  # sinfo -h
    r"(\S+)(?:\s+\w+=.*)?"
)
# MPI's `slots=4`. In Torque's nodes file, bare properties follow `np=4`.
_ATTRIBUTES = re.compile(r"\s(?:np|gpus)=.*|\s\w[\w-]*\s*=\s*\S+|:ppn=\S+")
# States of Slurm, PBS and LSF, and the usual user in pssh's second column.
_STATE = re.compile(
    r"(idle|alloc(ated)?|mix(ed)?|drain(ed|ing)?|drng|down|comp(leting)?|resv|reserved|maint|unk"
    r"|unknown|free|offline|job-\w+|state-unknown|ok|closed(_\w+)?|unavail|unreach|root)[*~#!%$@^-]?"
)
_LOCAL_NAME = re.compile(r"localhost\d?(\..*)?|ip6-\w+|ipv6-\w+|broadcasthost")
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]+|[0-9\[\],-]+")
_NAME = re.compile(r"[A-Za-z][\w.-]*")


class LineError(ValueError):
    def __init__(self, line: int, message: object) -> None:
        super().__init__(message)
        self.line = line


def host_entries(lines: Mapping[int, str]) -> Iterator[tuple[int, str]]:
    """Each host or node set, with the number of its line. Raises `LineError`."""
    layout = _Layout(is_one_line=len(lines) == 1)
    for number, text in lines.items():
        try:
            yield from ((number, entry) for entry in layout.entries(number, text))
        except ValueError as error:
            raise LineError(number, error) from None
    layout.check_columns()


class _Layout:
    """What the lines so far show of one file's layout."""

    def __init__(self, is_one_line: bool) -> None:
        self._is_one_line = is_one_line
        self._titles: list[str] = []
        self._delimiter: str | None = None
        self._column = 0
        self._is_typed_list = False
        self._lists: dict[int, list[str]] = {}  # by line: those that were taken as all hosts
        self._widths: dict[int, int] = {}  # by line: the cells of those that have a delimiter
        self._addresses: dict[str, dict[tuple[int, bool], str]] = {}  # of /etc/hosts, by name

    def entries(self, number: int, line: str) -> list[str]:
        text = line.lstrip()
        if _NO_HOST.fullmatch(text) or self._take_titles(line if "\t" in text else text):
            return []
        if self._titles:
            row = line if self._delimiter == "\t" else text
            return [] if _EMPTY_OR_TOTAL.fullmatch(text) else self._hosts_in_row(row)
        if field := _ONE_FIELD.fullmatch(text):
            return split(field[1])
        if found := re.search(_DELIMITER, text):
            self._widths[number] = len(_cells(text, found[0]))
        # Quotes and semicolons come from spreadsheets.
        text = re.sub("[\"';]", " ", _ATTRIBUTES.sub(" ", text))
        words = split(text)
        # A list of LIDs is all numbers, such as `11 0xc`.
        if len(words) > 1 and not all(map(_NUMBER.fullmatch, words)):
            if _STATE.fullmatch(words[1]):
                return [re.sub(r"^([^:]+):[0-9]+$", r"\1", words[0])]  # pssh's port is ssh's
            if words[1].isdigit() and not words[0].isdigit():
                return self._counted(words)
            if "," not in text and all(map(_NAME.fullmatch, words[1:])) and _is_ip(words[0]):
                return self._etc_hosts(words[0], words[1].lower())
            if odd := next((word for word in words if word.isdigit()), None):
                raise ValueError(f"{quoted(odd)} is a number, not a host; {_ADVICE}")
        if words:
            self._lists[number] = words
            # A table has no space after its commas, and no node sets side by side.
            if len(words) > 1:
                has_set = "[" in words[1] and _has_digit(words[0])
                has_comma = f"{words[0]}," in text
                self._is_typed_list |= has_set or (has_comma and (", " in text or "[" in text))
        return words

    def check_columns(self) -> None:
        """Refuse what reads as a list of hosts line by line, but is a table as a whole."""
        wide = {number: words for number, words in self._lists.items() if len(words) > 1}
        firsts = {words[0] for words in self._lists.values()}
        series = {_kind(word) for word in firsts if wide} - {""}
        seen: set[tuple[int, str]] = set()
        for number, words in wide.items():
            for cell in enumerate(words):
                if cell in seen and cell[1] not in firsts and _kind(cell[1]) not in series:
                    raise LineError(number, f"{quoted(cell[1])} repeats as a column; {_ADVICE}")
                if cell[0]:
                    seen.add(cell)
        # A line with no digit may hold titles that are not known here.
        rows = {number for number, words in self._lists.items() if any(map(_has_digit, words))}
        wide = {number: words for number, words in wide.items() if number in rows}
        is_wide = len(wide) > max(1, len(rows) // 2)
        if is_wide and not self._is_typed_list and _are_columns(list(wide.values())):
            number, (first, second, *_) = next(iter(wide.items()))
            cause = f"{quoted(first)} and {quoted(second)} look like columns"
            raise LineError(number, f"{cause}; {_ADVICE}, or title the hosts' column Hostname")
        for number, words in list(self._lists.items())[:1]:
            if self._may_be_unknown_titles(number):
                cause = f"{quoted(words[0])} and {quoted(words[1])} may be column titles"
                raise LineError(number, f"{cause}; {_ADVICE}, or title the hosts' column Hostname")
            is_capitalised = re.fullmatch("[A-Z][a-z]+", " ".join(words))
            stands_out = is_capitalised and len(rows) == len(self._lists) - 1
            if rows and (stands_out or _SHORT_TITLE.fullmatch(" ".join(words))):
                cause = f"{quoted(words[0])} may be a title or a host"
                raise LineError(number, f"{cause}; put a # before it, or move it down")

    def _may_be_unknown_titles(self, number: int) -> bool:
        """Whether this line has only words with no digit, above rows with as many cells."""
        titles, rows = self._lists[number], [each for each in self._lists if each != number]
        if len(titles) < 2 or not rows or any(map(_has_digit, titles)) or self._is_typed_list:
            return False
        if number in self._widths:
            return all(self._widths.get(row) == self._widths[number] for row in rows)
        kinds = {_kind(word) for row in rows for word in self._lists[row]}
        return len(kinds) > 1 and all(len(self._lists[row]) == len(titles) for row in rows)

    def _take_titles(self, text: str) -> bool:
        found = re.search(_DELIMITER, text)
        delimiter = found[0] if found else None
        titles = _cells(text, delimiter)
        columns = [index for index, title in enumerate(titles) if _TITLE.fullmatch(title)]
        is_first = not (self._titles or self._lists or self._addresses)
        may_be_titles = is_first or (delimiter and not self._titles and ", " not in text)
        if not columns and may_be_titles and len(titles) > 1 and not _has_digit(text):
            columns = [index for index, title in enumerate(titles) if _SHORT_TITLE.fullmatch(title)]
        if columns and self._lists:
            raise ValueError("column titles stand below other text; put a # before that text")
        if columns:
            self._titles, self._delimiter, self._column = titles, delimiter, columns[0]
        return bool(columns)

    def _hosts_in_row(self, text: str) -> list[str]:
        cell = self._cell(text)
        if re.search(r"[^,\s]\s+[^,\s]", re.sub(r"\[.*?\]", "0", cell)):
            cause = f"the host {quoted(cell)} has a space in it"
            raise ValueError(f"{cause}; put a comma between two hosts, and notes in another column")
        return split(cell)

    def _cell(self, text: str) -> str:
        """The host column of a row. A cell with a space in it, or none, moves those after it."""
        if len(self._titles) == 1:
            return text.strip("\"'")
        cells = _cells(text, self._delimiter)
        if self._column == 0 or len(cells) == len(self._titles):
            return cells[self._column]
        if self._delimiter == "\t" and self._column < len(cells) < len(self._titles):
            return cells[self._column]  # the empty cells at the end went with the line's margin
        is_last = self._column == len(self._titles) - 1
        if is_last and len(cells) > len(self._titles) and not self._delimiter:
            return cells[-1]
        raise ValueError(f"{len(cells)} columns stand under {len(self._titles)} titles; {_ADVICE}")

    def _counted(self, words: list[str]) -> list[str]:
        """A host and a count, as from `sinfo -N -h` and SGE, or LSF's line of such pairs."""
        hosts, counts = words[::2], words[1::2]
        are_pairs = len(hosts) == len(counts) and all(map(str.isdigit, counts))
        are_pairs = are_pairs and all(re.fullmatch(r"(?!\d+$)[\w.-]+", host) for host in hosts)
        are_alike = all(map(_has_digit, hosts[1:]))
        if are_pairs and are_alike and (self._is_one_line or len(hosts) == 1):
            return hosts
        # In `batch 4 cn[1-4]` the hosts come last.
        later = [word for word in words[2:] if _NAME.fullmatch(word) and _has_digit(word)]
        if are_pairs or "[" in "".join(words[2:]) or (later and not _has_digit(words[0])):
            raise ValueError(f"it is unclear which column has the hosts; {_ADVICE}")
        return words[:1]

    def _etc_hosts(self, address: str, name: str) -> list[str]:
        """The address, unless the same machine has one of another kind above."""
        if _LOCAL_NAME.fullmatch(name):
            return []
        parsed = ipaddress.ip_address(address)
        known = self._addresses.setdefault(name, {})
        is_new = not known
        if (earlier := known.setdefault((parsed.version, parsed.is_loopback), address)) != address:
            raise ValueError(f"{quoted(name)} has the address {earlier} above; {_ADVICE}")
        return [address] if is_new else []


def _cells(text: str, delimiter: str | None) -> list[str]:
    if not delimiter:
        return [word.strip("\"'") for word in text.split()]
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter))]
    except csv.Error as error:
        raise ValueError(error) from None


def _has_digit(word: str) -> bool:
    return re.search("[0-9]", word) is not None


def _are_columns(rows: list[list[str]]) -> bool:
    """Whether the first two words are of two kinds, as in `cn1 rack1`, or are `cn1 cn1-ib`."""
    left, right = ({_kind(words[column]) for words in rows} for column in (0, 1))
    pairs = (sorted(words[:2]) for words in rows)
    are_aliases = all(long.startswith((f"{short}.", f"{short}-")) for short, long in pairs)
    return are_aliases or (left.isdisjoint(right) and 1 in (len(left), len(right)))


def _kind(word: str) -> str:
    """Alike for the hosts of one series, for all IP addresses, and for all words with no digit."""
    if _is_ip(word):
        return "IP"
    return re.sub(r"[0-9]+|\[.*?\]", "0", word.lower()) if _has_digit(word) else ""


def _is_ip(word: str) -> bool:
    try:
        ipaddress.ip_address(word)
    except ValueError:
        return False
    return True

"""Hosts as a command line gives them: a node set, `@FILE`, or `@-` for standard input."""

from __future__ import annotations

import os
import re
import sys
import tempfile

from ibacm.config import lines
from libacm.services import parse_service

from .columns import LineError, host_entries
from .nodeset import MAX_NAMES, Budget, expand

_MAX_INCLUDE_DEPTH = 20
_SPREADSHEET_ERROR = re.compile(r"(#(?:N/A|DIV/0!|NAME\?|(?:REF|VALUE|NUM|NULL)!))[,;\t]")
_INCLUDE = re.compile(r"""#include\s+["<]?([^\s">]+)[">]?\s*(?:#.*)?""")
# `user@cn1:22` is for ssh, and so is its port. Slurm counts tasks as `cn1*4`, and LSF as `4*cn1`.
_LOGIN = re.compile(r"[\w.:-]+@(.+?)(?:(?<=[^:]):[0-9]+)?")
# Lustre writes an address as `192.0.2.1@o2ib`, or `12345-192.0.2.1@o2ib` with its process ID.
_NID = re.compile(r"(?:12345-)?(.+)@((?:o2ib|tcp|gni|gip|kfi|efa|ptlf?|lo)[0-9]*)")
_NID_ADDRESS = re.compile(r"(?:[0-9\[\],-]+\.){3}[0-9\[\],-]+|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+")
_LOOPBACK_NID = re.compile(r"(?:12345-)?0@lo")
_COUNTED = re.compile(r"(?:[0-9]+\*)?(.+?)(?:\*[0-9]+)?")
# In `cn1:4` the number is a port, or the count of processes in a file for MPICH or Intel MPI.
_NUMBERED = re.compile(r"([^:/]+):([0-9]{1,5})")
_MOST_PROCESSES = 1023
_MPICH_KEY = re.compile(r"\s(?:binding|ifhn|user)=")
_HOST = re.compile(
    r"\w[\w.-]*(:[0-9]+)?"
    r"|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(?:%[\w.-]+)?(?:\](:[0-9]+)?)?"
    r"|\.*/.*|[\w.-]+/(?![0-9]).*"  # a socket's path, but not PBS's cn1/0 or a network's /24
)


def read_hosts(*arguments: str, with_ports: bool = True) -> list[str]:
    """A file gives each host once. Raises ValueError, naming the file and the line.

    Daemons have ports and destinations do not, so `with_ports` says which a file is read for.
    """
    budget = Budget()
    sources = [
        _HostFile(each[1:], budget, with_ports) if each.startswith("@") else each
        for each in arguments
    ]
    for source in sources:
        if isinstance(source, str):
            budget.reserve(source)
    return [
        host
        for source in sources
        for host in (expand(source) if isinstance(source, str) else source.hosts())
    ]


class _HostFile:
    """A file and those that it includes, measured in full before any node set is expanded."""

    def __init__(self, path: str, budget: Budget, with_ports: bool) -> None:
        self._budget = budget
        self._with_ports = with_ports
        self._folder = os.path.dirname(path)
        self._paths: set[str] = set()
        self._node_sets: dict[str, str] = {}  # with the place where each was first seen
        self._name = "standard input" if path == "-" else path
        if path != "-":
            self._read(path, self._name, 0)
            return
        # The reader opens files by name, and /dev/stdin cannot be opened if it is a socket.
        with tempfile.TemporaryFile() as copy:
            copy.write(sys.stdin.buffer.read(lines.MAX_FILE_SIZE + 1) if sys.stdin else b"")
            copy.flush()
            self._read(f"/proc/self/fd/{copy.fileno()}", self._name, 0)

    def hosts(self) -> list[str]:
        hosts: dict[str, str] = {}
        for node_set, place in self._node_sets.items():
            try:
                for host in expand(node_set):
                    _check(host)
                    hosts.setdefault(host if "/" in host else host.lower(), host)
            except ValueError as error:
                raise ValueError(f"{place}: {error.args[-1]}") from None
        if not hosts:
            raise ValueError(f"{self._name} names no host")
        return list(hosts.values())

    def _read(self, path: str, name: str, depth: int, included_at: str = "") -> None:
        try:
            texts, includes = _read_lines(path)
            self._paths.add(os.path.realpath(path))
            found = [
                (number, _bare(entry, number))
                for number, entry in host_entries(texts)
                if not _LOOPBACK_NID.fullmatch(entry)
            ]
            if not self._with_ports or any(map(_MPICH_KEY.search, texts.values())):
                found = [(number, _without_number(entry)) for number, entry in found]
            _check_ports(found, texts)
        except lines.ConfigError as error:
            raise ValueError(f"{included_at}{name} {error.problem.message}") from None
        except LineError as error:
            raise ValueError(f"{name}:{error.line}: {error}") from None
        entries = [(number, entry, False) for number, entry in found]
        entries += [(number, file, True) for number, file in includes.items()]
        for number, entry, is_file in sorted(entries, key=lambda each: each[0]):
            if is_file:
                self._include(entry, f"{name}:{number}", depth + 1)
            else:
                self._add(entry, f"{name}:{number}")

    def _add(self, node_set: str, place: str) -> None:
        if node_set not in self._node_sets:
            self._node_sets[node_set] = place
            try:
                self._budget.reserve(node_set)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None

    def _include(self, file: str, place: str, depth: int) -> None:
        """As in pdsh, a bare name is looked for beside the first file."""
        path = file if file.startswith(("./", "../")) else os.path.join(self._folder, file)
        if depth > _MAX_INCLUDE_DEPTH:
            raise ValueError(f"{place}: #include is nested more than {_MAX_INCLUDE_DEPTH} deep")
        if "\0" in path or os.path.realpath(path) not in self._paths:
            self._read(path, path, depth, f"{place}: the included file ")


def _read_lines(path: str) -> tuple[dict[int, str], dict[int, str]]:
    """The distinct lines, and the files of pdsh's `#include`, each by line number."""
    report = lines.Report(path)
    seen: set[str] = set()  # PBS and LSF repeat a host's line for each of its cores
    texts, includes = {}, {}
    for number, line in lines.numbered_lines(path):
        if line in seen:
            continue
        seen.add(line)
        if error := _SPREADSHEET_ERROR.match(line):
            raise LineError(number, f"{error[1]} makes this row a comment; correct that cell")
        if include := _INCLUDE.fullmatch(line.strip().lstrip("\ufeff")):
            includes[number] = include[1]
        elif text := lines.before_comment(lines.content(line, number, report)).rstrip():
            # In a table with tabs, a tab at the start stands for an empty cell.
            texts[number] = "\t" * (len(line) - len(line.lstrip("\t"))) + text
            if len(texts) > MAX_NAMES:
                raise LineError(number, f"there are more than {MAX_NAMES:,} different lines")
    if report.problems:
        raise LineError(report.problems[0].line, report.problems[0].message)
    return texts, includes


def _bare(entry: str, line: int) -> str:
    """A host or node set without the user, count or Lustre network that goes with it."""
    if entry.count("@") > 1 or ("@" in entry and ":/" in entry):
        cause = f"{lines.quoted(entry)} looks like a Lustre mount source"
        raise LineError(line, f"{cause}; give one address on each line")
    if (nid := _NID.fullmatch(entry)) and nid[1] != "root":
        if _NID_ADDRESS.fullmatch(nid[1]) or (nid[2].startswith("o2ib") and nid[1][0].isalpha()):
            return nid[1]
        cause = f"{lines.quoted(entry)} may be a Lustre address, or a user at the host {nid[2]}"
        raise LineError(line, f"{cause}; give only the host's name or IP address")
    if (login := _LOGIN.fullmatch(entry)) and _NID_ADDRESS.fullmatch(entry.partition("@")[0]):
        raise LineError(line, f"{lines.quoted(login[1])} is no Lustre network; leave it out")
    for form in _LOGIN, _COUNTED:
        if match := form.fullmatch(entry):
            entry = match[1]
    return entry


def _without_number(entry: str) -> str:
    match = _NUMBERED.fullmatch(entry)
    return match[1] if match else entry


def _check_ports(entries: list[tuple[int, str]], texts: dict[int, str]) -> None:
    """Refuse what may be a file for MPICH: one host to a line, and most with a small number."""
    numbered = {line: match for line, entry in entries if (match := _NUMBERED.fullmatch(entry))}
    if (
        2 * len(numbered) >= len(entries) > 0
        and all(int(match[2]) <= _MOST_PROCESSES for match in numbered.values())
        and all(re.fullmatch(r"\t*[\w.:-]+", text) for text in texts.values())
    ):
        line, match = next(iter(numbered.items()))
        raise LineError(
            line,
            f"{match[2]} in {lines.quoted(match[0])} may be a TCP port or MPI's count of processes;"
            " for a port, put a comma after it; for counts, pipe `cut -d: -f1 FILE` to @-",
        )


def _check(host: str) -> None:
    match = _HOST.fullmatch(host)
    if not match or match[1] or host[0] == "[":
        parse_service(host)
    if not match:
        raise ValueError(
            f"{lines.quoted(host)} is not a host; groups, exclusions and other columns are not "
            "read, so give one host or node set on each line"
        )

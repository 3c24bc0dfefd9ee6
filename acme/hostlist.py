"""The hosts after `-P`: a node set, `@FILE`, or `@-` for standard input."""

from __future__ import annotations

import re
import sys
import tempfile

from ibacm.config import lines
from libacm.services import parse_service

from .nodeset import MAX_NAMES, expand

# Quotes and semicolons come from spreadsheets, and `slots=4` from MPI host files.
_NOT_A_HOST = re.compile(r"""["';]|#.*|\s\w[\w-]*\s*=\s*\S+""")


def read_hosts(argument: str) -> list[str]:
    """Raises ValueError, naming the file and the line."""
    if not argument.startswith("@"):
        return expand(argument)
    if argument != "@-":
        return _read_file(argument[1:], argument[1:])
    # The reader opens files by name, and /dev/stdin cannot be opened if it is a socket.
    with tempfile.TemporaryFile() as copy:
        copy.write(sys.stdin.buffer.read(lines.MAX_FILE_SIZE + 1) if sys.stdin else b"")
        copy.flush()
        return _read_file(f"/proc/self/fd/{copy.fileno()}", "standard input")


def hosts_on_line(text: str) -> list[str]:
    node_set = _NOT_A_HOST.sub(" ", text)
    hosts = expand(node_set) if node_set.replace(",", " ").strip() else []
    for host in hosts:
        parse_service(host)
    return hosts


def _read_file(path: str, name: str) -> list[str]:
    report = lines.Report(path)
    hosts: list[str] = []
    try:
        for number, text in lines.read_lines(report):
            try:
                hosts += hosts_on_line(text)
            except ValueError as error:
                report.add(number, str(error.args[-1]))
            if len(hosts) > MAX_NAMES:
                raise ValueError(f"{name} has more than {MAX_NAMES:,} hosts")
    except lines.ConfigError as error:
        raise ValueError(f"{name} {error.problem.message}") from None
    if report.problems:
        raise ValueError(f"{name}:{report.problems[0].line}: {report.problems[0].message}")
    if not hosts:
        raise ValueError(f"{name} names no host")
    return hosts

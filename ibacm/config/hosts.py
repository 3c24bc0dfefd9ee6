"""The hosts preload file: `name-or-IP GID` lines."""

from __future__ import annotations

import re
from itertools import repeat
from socket import AF_INET, AF_INET6, inet_pton

from libacm.addresses import ADDRESS_SIZE, AddressType, Gid

from .lines import Report, before_comment, content, quoted, read_chunks, split_words
from .values import name_or_ip

MAX_HOSTS_FILE_SIZE = 128 << 20  # over a million lines with the longest names

# Ordinary lines are converted a run at a time, which is several times faster than one by one.
_ADDRESS = rf"[A-Za-z][\w.-]{{0,{ADDRESS_SIZE - 1}}}|[0-9.]{{7,15}}|[0-9A-Fa-f:]{{3,39}}"
_PLAIN_LINE = rf"[ \t]{{0,99}}(?:{_ADDRESS})[ \t]{{1,99}}[0-9A-Fa-f:]{{3,39}}[ \t]{{0,99}}\n+"
_RUN_OR_LINE = re.compile(rf"((?:{_PLAIN_LINE})+)|.+\n*|\n+", re.ASCII)
_COMMENTS = re.compile(r"#(?<!\S#).*")
_NAME, _IPV4, _IPV6 = (
    bytes([kind]) for kind in (AddressType.NAME, AddressType.IPV4, AddressType.IPV6)
)
_NO_GUID = bytes(8)


def read_hosts(report: Report) -> dict[bytes, bytes]:
    """The packed GID for each `Address.key`; the last line wins. Raises `ConfigError`."""
    reader = _Reader(report)
    number = 1
    for chunk in read_chunks(report.file, MAX_HOSTS_FILE_SIZE):
        for match in _RUN_OR_LINE.finditer(_COMMENTS.sub("", chunk)):
            text = match[0]
            if not (match[1] and reader.add_run(text)):
                for offset, line in enumerate(text.split("\n")):
                    reader.add_line(line, number + offset)
            number += text.count("\n")
    return reader.hosts


class _Reader:
    def __init__(self, report: Report) -> None:
        self.hosts: dict[bytes, bytes] = {}
        self._report = report
        self._gids: dict[bytes, bytes] = {}  # so that a port's addresses share one object

    def add_run(self, text: str) -> bool:
        """Add lines of two words each. Adds none, and returns False, if any may need a warning."""
        words = text.lower().split()
        try:
            keys = [
                _IPV6 + inet_pton(AF_INET6, word)
                if ":" in word
                else (_NAME + word.encode() if word >= "a" else _IPV4 + inet_pton(AF_INET, word))
                for word in words[::2]
            ]
            gids = list(map(inet_pton, repeat(AF_INET6), words[1::2]))
        except OSError:
            return False
        if max(gids)[0] == 0xFF or any(map(bytes.endswith, gids, repeat(_NO_GUID))):
            return False
        if len(set(keys)) < len(keys) or not self.hosts.keys().isdisjoint(keys):
            return False
        self.hosts.update(zip(keys, map(self._gids.setdefault, gids, gids)))
        return True

    def add_line(self, line: str, number: int) -> None:
        if not (text := content(line, number, self._report)):
            return
        words = split_words(text)
        try:
            if len(words) < 2:
                raise ValueError(f"expected 'name-or-IP GID', not {quoted(text)}")
            address, gid = name_or_ip(words[0]), _port_gid(before_comment(words[1]))
        except ValueError as error:
            self._report.add(number, f"{error}; line ignored")
            return
        if (earlier := self.hosts.get(address.key, gid)) != gid:
            self._report.add(number, f"{address} was {Gid(earlier)} above; using {Gid(gid)}")
        self.hosts[address.key] = self._gids.setdefault(gid, gid)


def _port_gid(word: str) -> bytes:
    try:
        gid = Gid(word).packed
    except ValueError:
        raise ValueError(f"{quoted(word)} is not a GID, such as fe80::200:0:0:201") from None
    if gid[0] == 0xFF or gid.endswith(_NO_GUID):
        raise ValueError(f"{Gid(gid)} is not the GID of a port")
    return gid

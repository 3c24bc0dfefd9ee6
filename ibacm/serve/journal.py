"""What each connection is owed, kept in a memory file that outlives the process.

librdmacm waits for ever for a reply, and takes any reply for that of its latest request. So a lost
request hangs a job, and a second answer gives it wrong paths from then on. Every answer is
therefore struck from the journal just before it is written to the socket, never after.

The file is in host byte order:

    0       the bytes last read; a first byte of 0 with a count of 0 means that there are none
    4096    header: where the records start and end, and their CRC-32
    4160    the inode of the socket that is being read, and how many bytes came (64 bits each)
    4224    records, each a `_Record` and then its data

A change is appended, and takes effect with the one write of the header.
"""

from __future__ import annotations

import collections
import enum
import logging
import mmap
import os
import zlib
from collections.abc import Iterator

import attrs
from construct import Bytes, Int32un, Int64un

from libacm.layout import Layout

from . import protocol
from .connection import Buffer, Connection

VERSION = 1
READ_SIZE = 4096
READER, _COUNT = 520, 521  # indexes into `Inbox.words`

_MAGIC = b"ibacmjnl"
_HEADER_AT = READ_SIZE
_RECORDS = _HEADER_AT + 128


@attrs.frozen
class _Header:
    magic: bytes
    version: int
    restarts: int
    start: int
    end: int
    crc: int


class _Kind(enum.IntEnum):
    UNREAD = 1  # keep the last `kept` bytes of the buffer, and add the data
    UNSENT = 2  # likewise
    ASKED = 3  # the data is a request that now waits
    ANSWERED = 4  # and no longer does
    CLOSED = 5


@attrs.frozen
class _Record:
    inode: int
    kind: int
    kept: int
    length: int


_HEADER = Layout(
    _Header,
    "magic" / Bytes(8),
    "version" / Int32un,
    "restarts" / Int32un,
    "start" / Int64un,
    "end" / Int64un,
    "crc" / Int32un,
)
_RECORD = Layout(_Record, "inode" / Int64un, "kind" / Int32un, "kept" / Int32un, "length" / Int32un)


@attrs.define
class Saved:
    """One connection as an earlier process left it."""

    unread: bytearray = attrs.Factory(bytearray)
    unsent: bytearray = attrs.Factory(bytearray)
    waiting: collections.Counter[bytes] = attrs.Factory(collections.Counter)


class Inbox:
    """Requests are read straight into the file, so a crash during a cache hit loses none."""

    def __init__(self, fd: int = -1) -> None:
        self.page = mmap.mmap(fd, _RECORDS, mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED)
        self.words = memoryview(self.page).cast("Q")
        self.buffers = [memoryview(self.page)[:READ_SIZE]]

    def take(self, count: int) -> bytes:
        """What was just read. It stays here as well until `clear`."""
        self.words[_COUNT] = count
        return self.page[:count]

    def clear(self) -> None:
        # Clear the inode first: without it, a successor ignores the other two fields.
        self.words[READER] = 0
        self.words[_COUNT] = self.page[0] = 0


class Journal:
    """`saved` is what the file held. It stays in the file until the first `rewrite`."""

    def __init__(self, fd: int | None, log: logging.Logger) -> None:
        self._log = log
        self.connections: dict[int, Connection] = {}  # by inode
        self.saved: dict[int, Saved] = {}
        self.restarts = 0
        self.record_count = 0
        self._start = self._end = _RECORDS
        self._crc = 0
        self._is_valid = False
        self.fd = os.memfd_create("ibacm-journal") if fd is None else fd
        os.fchmod(self.fd, 0o600)
        with open(self.fd, "rb", closefd=False) as file:
            file.seek(0)
            content = file.read()
        os.ftruncate(self.fd, max(len(content), _RECORDS))
        self.inbox = Inbox(self.fd)
        if fd is not None:
            try:
                self._load(content)
            except ValueError as error:
                log.warning(
                    "keeping the clients, but not their open requests: the journal %s", error
                )
            self.restarts += 1

    def _load(self, content: bytes) -> None:
        if len(content) < _RECORDS or not content.startswith(_MAGIC, _HEADER_AT):
            raise ValueError("is damaged")
        header = _HEADER.decode(content, _HEADER_AT)
        if header.version != VERSION:
            raise ValueError(f"has version {header.version}, and this release reads {VERSION}")
        records = content[header.start : header.end]
        is_whole = _RECORDS <= header.start <= header.end <= len(content)
        if not is_whole or zlib.crc32(records) != header.crc:
            raise ValueError("is damaged")
        self.saved = _replay(records)
        self.restarts, self._start, self._end = header.restarts, header.start, header.end
        if reader := self.inbox.words[READER]:
            saved, data = self.saved.setdefault(reader, Saved()), content[:READ_SIZE]
            count = self.inbox.words[_COUNT]
            if not count and data[0] and not saved.unread:
                count = protocol.length_or_zero(data)  # the process died as the read returned
            saved.unread += data[:count]

    def add(self, connection: Connection, inode: int) -> None:
        """Follow it from now on. `rewrite` puts what it holds already into the file."""
        connection.inode = inode
        self.connections[inode] = connection

    def remove(self, connection: Connection) -> None:
        self.connections.pop(connection.inode, None)
        self._append([_record(connection, _Kind.CLOSED)])
        connection.inode = 0

    def record(self, connection: Connection, *, about_to_send: bool = False) -> None:
        """Add what has changed. `about_to_send` counts all of `unsent` as written."""
        records = [
            _record(connection, _Kind.ASKED if began else _Kind.ANSWERED, request)
            for began, request in connection.changes
        ]
        connection.changes.clear()
        records += _change(connection, _Kind.UNREAD, connection.unread)
        records += _change(connection, _Kind.UNSENT, connection.unsent, as_empty=about_to_send)
        self._append(records, settles=connection.inode)

    def rewrite(self) -> None:
        """Replace the history with the present state. No request may be half handled."""
        records = []
        for connection in self.connections.values():
            connection.changes.clear()
            records += [_record(connection, _Kind.ASKED, r) for r in connection.waiting.values()]
            for kind, buffer in (
                (_Kind.UNREAD, connection.unread),
                (_Kind.UNSENT, connection.unsent),
            ):
                buffer.kept = buffer.recorded = 0
                records += _change(connection, kind, buffer)
        data, self.record_count = b"".join(records), len(records)
        # The old records stay whole until the header points at the new ones.
        start = _RECORDS if _RECORDS + len(data) <= self._start else self._end
        self._is_valid = True
        self._commit(data, start, start, 0, clear_inbox=True)
        os.ftruncate(self.fd, self._end)

    @property
    def needs_rewrite(self) -> bool:
        waiting = sum(len(connection.waiting) for connection in self.connections.values())
        return not self._is_valid or self.record_count > 2 * waiting

    def _append(self, records: list[bytes], settles: int = 0) -> None:
        clear_inbox = self.inbox.words[READER] == settles
        if records and self._is_valid:
            self.record_count += len(records)
            self._commit(b"".join(records), self._start, self._end, self._crc, clear_inbox)
        elif clear_inbox:
            self.inbox.clear()

    def _commit(self, data: bytes, start: int, at: int, crc: int, clear_inbox: bool) -> None:
        header = _Header(
            _MAGIC, VERSION, self.restarts, start, at + len(data), zlib.crc32(data, crc)
        )
        encoded = _HEADER.encode(header)
        try:
            if os.pwrite(self.fd, data, at) < len(data):
                raise OSError("it is cut short")
            if clear_inbox:
                self.inbox.clear()
            os.pwrite(self.fd, encoded, _HEADER_AT)
        except OSError as error:
            # A journal that is behind would have requests answered twice.
            self.inbox.page[_HEADER_AT], self._is_valid = 0, False
            self._log.warning("cannot write the journal, so a restart may lose requests: %s", error)
        else:
            self._start, self._end, self._crc = start, header.end, header.crc


def _record(connection: Connection, kind: _Kind, data: bytes = b"", kept: int = 0) -> bytes:
    return _RECORD.encode(_Record(connection.inode, kind, kept, len(data))) + data


def _change(
    connection: Connection, kind: _Kind, buffer: Buffer, as_empty: bool = False
) -> Iterator[bytes]:
    kept, length = (0, 0) if as_empty else (buffer.kept, len(buffer))
    if not buffer.recorded == kept == length:
        yield _record(connection, kind, bytes(buffer[kept:length]), kept)
        buffer.recorded = buffer.kept = length


def _replay(records: bytes) -> dict[int, Saved]:
    """Raises ValueError."""
    connections: dict[int, Saved] = collections.defaultdict(Saved)
    offset = 0
    while offset < len(records):
        record = _RECORD.decode(records, offset)
        offset += _RECORD.size + record.length
        kind, saved = _Kind(record.kind), connections[record.inode]
        data = records[offset - record.length : offset]
        if kind is _Kind.CLOSED:
            del connections[record.inode]
        elif kind is _Kind.ASKED:
            saved.waiting[data] += 1
        elif kind is _Kind.ANSWERED:
            saved.waiting[data] -= 1
        else:
            buffer = saved.unread if kind is _Kind.UNREAD else saved.unsent
            del buffer[: len(buffer) - record.kept]
            buffer += data
    return dict(connections)

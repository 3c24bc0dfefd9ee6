"""Client messages spelt out by hand, so that tests of the daemon do not rest on its own codecs."""

import socket
import struct
import sys
from typing import NamedTuple

from libacm import PathRecord

RESOLVE, PERF_QUERY, EP_QUERY = 1, 2, 3
NAME, IPV4, IPV6, GID, LID, PATH = 1, 2, 3, 4, 5, 0x10
SOURCE, DESTINATION, NODELAY, QUERY_SA = 1, 2, 1 << 30, 1 << 31


def message(opcode, body=b"", *, tid=0, version=1, data=b"", order=None, length=None):
    order = order or (sys.byteorder if opcode & 0x0F == RESOLVE else "big")
    length = (16 + len(body) if length is None else length).to_bytes(2, order)
    return struct.pack(">BBx3s2sQ", version, opcode, data, length, tid) + body


def entry(flags, kind, data):
    return struct.pack("=IHxx64s", flags, kind, data)


def address(flags, text):
    """An entry for an IP address, or else for a name."""
    for kind, family in (IPV4, socket.AF_INET), (IPV6, socket.AF_INET6):
        try:
            return entry(flags, kind, socket.inet_pton(family, text))
        except OSError:
            pass
    return entry(flags, NAME, text.encode())


def path(flags=0, **fields):
    return entry(flags, PATH, bytes(PathRecord(**fields)))


def resolve(*entries, tid=0):
    return message(RESOLVE, b"".join(entries), tid=tid)


def lookup(destination, source="host1", *, flags=0, tid=0):
    sources = [address(SOURCE, source)] if source else []
    return resolve(*sources, address(DESTINATION | flags, destination), tid=tid)


class Reply(NamedTuple):
    version: int
    opcode: int
    status: int
    data: bytes
    length: bytes
    tid: int
    body: bytes

    @property
    def path(self):
        assert self.status == 0
        return PathRecord.from_bytes(self.body[8:72])


def take_replies(buffer, order=None):
    """Remove the whole replies from the start of a bytearray."""
    replies, start = [], 0
    while len(buffer) - start >= 16:
        header = struct.unpack_from(">BBB3s2sQ", buffer, start)
        usual = sys.byteorder if header[1] & 0x0F == RESOLVE else "big"
        length = int.from_bytes(header[4], order or usual)
        assert length >= 16
        if len(buffer) - start < length:
            break
        replies.append(Reply(*header, bytes(buffer[start + 16 : start + length])))
        start += length
    del buffer[:start]
    return replies


def connect(address, timeout=60):
    """A blocking socket to a unix socket's path, or to an IP address and a port."""
    if isinstance(address, tuple):
        return socket.create_connection(address, timeout)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(address)
    sock.settimeout(timeout)
    return sock


def exchange(sock, *requests):
    """Send them together, and wait for as many replies."""
    sock.sendall(b"".join(requests))
    buffer, replies = bytearray(), []
    while len(replies) < len(requests):
        data = sock.recv(65536)
        assert data, "the daemon hung up"
        buffer += data
        replies += take_replies(buffer)
    assert (len(replies), buffer) == (len(requests), b"")
    return replies

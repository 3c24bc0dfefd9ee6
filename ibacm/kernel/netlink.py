"""Netlink's framing, and a socket that hears only the kernel. Nothing here waits."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator

import attrs
from construct import Int16un, Int32un, Padding

from libacm.layout import Layout

ROUTE, UEVENT, RDMA = 0, 15, 20

ERROR, DONE = 2, 3
REQUEST, ACK, DUMP_INTERRUPTED, DUMP, CREATE = 0x1, 0x4, 0x10, 0x300, 0x400

_SOL_NETLINK, _ADD_MEMBERSHIP, _DROP_MEMBERSHIP = 270, 1, 2
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06  # classic BPF
_TYPE_MASK = 0x3FFF  # the bits above say "nested" and "network order"
_MAX_DATAGRAM = 65536
_BATCH = 64  # datagrams read in one go, so that a flood starves nobody
_DUMP_TRIES = 3


@attrs.frozen
class _Header:
    length: int
    type: int
    flags: int
    sequence: int


@attrs.frozen
class _AttributeHeader:
    length: int
    type: int


_HEADER = Layout(
    _Header,
    "length" / Int32un,
    "type" / Int16un,
    "flags" / Int16un,
    "sequence" / Int32un,
    Padding(4),
)
_ATTRIBUTE = Layout(_AttributeHeader, "length" / Int16un, "type" / Int16un)


@attrs.frozen
class Message:
    type: int
    flags: int = 0
    sequence: int = 0
    body: bytes = b""

    def __bytes__(self) -> bytes:
        header = _Header(_HEADER.size + len(self.body), self.type, self.flags, self.sequence)
        return _HEADER.encode(header) + self.body


def _aligned(length: int) -> int:
    return length + -length % 4


def messages(datagram: bytes) -> Iterator[Message]:
    """The messages of a datagram, up to the first that is cut short."""
    offset = 0
    while len(datagram) - offset >= _HEADER.size:
        header = _HEADER.decode(datagram, offset)
        if not _HEADER.size <= header.length <= len(datagram) - offset:
            return
        body = datagram[offset + _HEADER.size : offset + header.length]
        yield Message(header.type, header.flags, header.sequence, body)
        offset += _aligned(header.length)


def attributes(data: bytes) -> list[tuple[int, bytes]]:
    """Each attribute's type and value, in order. Raises ValueError if one is cut short."""
    found = []
    offset = 0
    while offset < len(data):
        header = _ATTRIBUTE.decode(data, offset)
        if not _ATTRIBUTE.size <= header.length <= len(data) - offset:
            raise ValueError(f"attribute {header.type} claims {header.length} bytes")
        value = data[offset + _ATTRIBUTE.size : offset + header.length]
        found.append((header.type & _TYPE_MASK, value))
        offset += _aligned(header.length)
    return found


def attribute(kind: int, value: bytes) -> bytes:
    header = _AttributeHeader(_ATTRIBUTE.size + len(value), kind)
    return _ATTRIBUTE.encode(header) + value + bytes(-len(value) % 4)


def u32(kind: int, value: int) -> bytes:
    return attribute(kind, value.to_bytes(4, sys.byteorder))


def unsigned(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def signed(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder, signed=True)


def string(value: bytes) -> str:
    """Text as the file system would decode it: pass it through `printable` to show it."""
    return os.fsdecode(value.partition(b"\0")[0])


def open_socket(protocol: int, *groups: int) -> socket.socket:
    """A non-blocking socket in these multicast groups, numbered from 1 to 32."""
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    try:
        sock.bind((0, sum(1 << group - 1 for group in groups)))
    except OSError:
        sock.close()
        raise
    return sock


def set_membership(sock: socket.socket, group: int, member: bool) -> None:
    sock.setsockopt(_SOL_NETLINK, _ADD_MEMBERSHIP if member else _DROP_MEMBERSHIP, group)


def make_room(sock: socket.socket, size: int) -> None:
    """Enlarge the receive buffer, beyond the system's limit if we may."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
    with contextlib.suppress(PermissionError):
        sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)


def pass_only(sock: socket.socket, offset: int, values: Iterable[int]) -> None:
    """Have the kernel drop each message unless its body has one of these u32s at `offset`."""
    program = [(_LOAD_WORD, 0, 0, _HEADER.size + offset)]
    for value in values:  # BPF loads in network order
        program += [(_JUMP_IF_EQUAL, 0, 1, socket.htonl(value)), (_RETURN, 0, 0, _MAX_DATAGRAM)]
    program.append((_RETURN, 0, 0, 0))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    reference = struct.pack("HP", len(program), ctypes.addressof(code))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)


def send(sock: socket.socket, message: Message) -> None:
    sock.sendto(bytes(message), (0, 0))


def _receive(sock: socket.socket) -> bytes:
    """The next datagram, or nothing if it is a process's: only the kernel has port ID 0."""
    datagram, (sender, _) = sock.recvfrom(_MAX_DATAGRAM)
    return datagram if sender == 0 else b""


@attrs.frozen
class Batch:
    datagrams: list[bytes]
    overrun: bool  # the socket was full, and the kernel dropped some


def pending(sock: socket.socket) -> Batch:
    """Some of what the kernel has sent. The socket stays readable if there is more."""
    datagrams, overrun = [], False
    for _ in range(_BATCH):
        try:
            if datagram := _receive(sock):
                datagrams.append(datagram)
        except BlockingIOError:
            break
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            overrun = True
    return Batch(datagrams, overrun)


def drain(sock: socket.socket) -> Batch:
    """All that the kernel has sent."""
    datagrams, overrun = [], False
    while (batch := pending(sock)).datagrams or batch.overrun:
        datagrams += batch.datagrams
        overrun |= batch.overrun
    return Batch(datagrams, overrun)


class Requester:
    """Asks the kernel, which answers within our own system calls: there is never a wait."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._sequence = 0

    def ask(self, kind: int, body: bytes = b"", flags: int = 0) -> list[bytes]:
        """The bodies of the replies. Raises the kernel's refusal as an OSError."""
        return [reply.body for reply in self._request(kind, REQUEST | ACK | flags, body)]

    def dump(self, kind: int, body: bytes = b"") -> list[bytes]:
        """Like `ask`, for a whole table. Starts again if that changes under the dump."""
        for _ in range(_DUMP_TRIES):
            replies = self._request(kind, REQUEST | DUMP, body)
            if not any(reply.flags & DUMP_INTERRUPTED for reply in replies):
                break
        return [reply.body for reply in replies]

    def _request(self, kind: int, flags: int, body: bytes) -> list[Message]:
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        return self.exchange(Message(kind, flags, self._sequence, body))

    def exchange(self, request: Message) -> list[Message]:
        """Send a message that asks for a dump or an acknowledgement, and read up to its end."""
        send(self._socket, request)
        replies: list[Message] = []
        while True:
            for reply in messages(_receive(self._socket)):
                if reply.sequence != request.sequence:
                    continue
                if reply.type not in (ERROR, DONE):
                    replies.append(reply)
                elif (code := -signed(reply.body[:4])) > 0:
                    raise OSError(code, os.strerror(code))
                else:
                    return replies

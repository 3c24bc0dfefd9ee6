"""Reads requests and answers those that are cache hits. `_hit_loop.c` does the same, faster.

A change here needs the same change there. A hit is a few microseconds of work, and a function call
is a noticeable part of that, so the functions are long.
"""

from __future__ import annotations

import _socket
import errno
import os
import select
import socket
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from math import inf

from libacm.addresses import AddressType

from ..cache.cache import Cache
from ..cache.routes import ROW
from ..cache.state import VALID, Origin
from ..kernel.socket_owner import CREDENTIALS
from .journal import READ_SIZE, READER, Inbox
from .shapes import Layouts, Shape, Tables, without_padding

BATCH = 256
TAKE_EVENTS = -1  # in place of a descriptor: events may have come before the batch's requests

# A descriptor, its epoll events, and what was read from it, if it was read.
Work = tuple[int, int, "bytes | None"]

_NAME, _GID, _LID = map(int, (AddressType.NAME, AddressType.GID, AddressType.LID))
_LONGEST_WAIT = 86_400.0  # the system call takes milliseconds, in 31 bits
_LOCAL = Origin.LOCAL
_ROW_SIZE, _unpack_row, _from_bytes, _join = ROW.size, ROW.unpack_from, int.from_bytes, b"".join


class Finder:
    """`tables` gives an endpoint's on demand. `caller_hits` is `Usage.hits`."""

    def __init__(self, tables: Mapping[Cache, Tables], caller_hits: array[int]) -> None:
        self._tables = tables
        self._caller_hits = caller_hits

    def answer(self, layouts: Layouts, request: bytes, slot: int, now: float) -> bytes | None:
        """The reply, if `request` is exactly one request and a hit. Counts it."""
        for _, _, shapes, split in layouts.get(len(request), ()):
            head, tid, before, field, after = split(request)
            if shape := shapes.get(head + before + after):
                break
        else:
            return None
        if not isinstance(shape, Shape) and not (shape := shape(field)):
            return None
        key_start, is_packed, cache, endpoint_hits, own_slot, replies, look_up = shape
        (
            until,
            hits,
            rows,
            least_route,
            clock_offset,
            templates,
            guids,
            lids,
            lid_mask,
            has_other_routes,
            prefixes,
            hosts,
            hosts_until,
            pinned,
            learnt,
            least_address,
            exceptions,
        ) = self._tables[cache]
        if now >= until:
            return None

        kind = key_start[0]
        if kind == _NAME:
            field = field.partition(b"\0")[0].lower()
        key, lid = key_start + field, 0
        if not is_packed:
            pass
        elif kind == _LID:
            lid = _from_bytes(field, "big")
            if has_other_routes and lid & lid_mask in has_other_routes:
                lid = 0
        else:
            if kind != _GID:
                gid = hosts.get(key)
                if row := pinned.get(key) or learnt.get(key):
                    is_good = row.state is VALID and row.sequence >= least_address
                    is_good = is_good and now < row.expires and row.origin is not _LOCAL
                    gid = row.gid if is_good and row.listed == gid else None
                elif now >= hosts_until:
                    gid = None
                for keys in exceptions:
                    if key in keys:
                        gid = None
                field = gid[8:] if gid and gid.startswith(prefixes) else b""
            wanted = _from_bytes(field, "big")
            place = bisect_left(guids, wanted)
            if place < len(guids) and guids[place] == wanted:
                lid = lids[place]

        reply = None
        if 0 < (offset := lid * _ROW_SIZE) < len(rows):
            guid, template, _, state, sequence, _, _, expires = _unpack_row(rows, offset)
            is_good = state == VALID and sequence >= least_route and now < expires + clock_offset
            if is_good and (parts := replies[templates[template]]):
                head, before, middle, after = parts
                reply = _join((head, tid, before, guid, middle, lid.to_bytes(2, "big"), after))
                hits[key] = hits.get(key, 0) + 1
        if reply or (reply := look_up(key, tid, now)):
            endpoint_hits[0] += 1
            self._caller_hits[slot if own_slot is None else own_slot] += 1
        return reply


class Loop:
    """Serves the descriptors of one epoll set, and hands back all that is not a hit.

    `plain` has the inode and the caller's slot of each descriptor that the loop may read. It closes
    one that has ended if its value in `clients` is None, and removes it from both. `send_rest` is
    given a descriptor and the part of a reply that could not be written.
    """

    def __init__(
        self,
        finder: Finder,
        client_layouts: Layouts,
        kernel_layouts: Layouts,
        epoll: select.epoll,
        inbox: Inbox,
        plain: dict[int, tuple[int, int]],
        clients: dict[int, object],
        send_rest: Callable[[int, bytes], None],
    ) -> None:
        self._answer = finder.answer
        self._client_layouts, self._kernel_layouts = client_layouts, kernel_layouts
        self._epoll = epoll
        self._inbox = inbox
        self._plain, self._clients = plain, clients
        self._send_rest = send_rest
        self._batch: Iterator[tuple[int, int]] | None = None

    def run(
        self, offset: float, ends: float, stop_fd: int, events_fd: int, kernel: socket.socket | None
    ) -> Work | None:
        """Serve until there is other work, and go on from there at the next call.

        Returns None between two batches, once `time.monotonic()` has passed `ends` or `stop_fd` is
        readable. If `stop_fd` is -1 it never waits, and returns None when nothing is ready.
        `offset` is how far trio's clock is ahead of `time.monotonic()`.
        """
        poll, answer, plain = self._epoll.poll, self._answer, self._plain
        page, words, buffers = self._inbox.page, self._inbox.words, self._inbox.buffers
        readv, write, monotonic, layouts = os.readv, os.write, time.monotonic, self._client_layouts
        kernel_fd, batch, time_left = kernel.fileno() if kernel else -1, self._batch, 0.0
        has_events = (events_fd, select.EPOLLIN)
        if stop_fd >= 0:
            waiter, only_requests = select.poll(), [(self._epoll.fileno(), select.POLLIN)]
            waiter.register(self._epoll, select.POLLIN)
            waiter.register(stop_fd, select.POLLIN)
            time_left = max(0.0, ends - monotonic())
        while time_left >= 0:
            if batch is None:
                if stop_fd >= 0:
                    milliseconds = None if ends == inf else min(time_left, _LONGEST_WAIT) * 1000
                    if waiter.poll(milliseconds) != only_requests:
                        return None
                ready = poll(0, BATCH)
                if not ready:
                    return None
                # The kernel's requests are read here only while it has the loop to itself. Among
                # clients, one request in each batch would be too small a share for a whole node.
                if kernel and ready[0][0] == kernel_fd and len(ready) == 1:
                    if (request := self._serve_kernel(kernel, monotonic() + offset)) is not None:
                        return kernel_fd, select.EPOLLIN, request
                    time_left = ends - monotonic()
                    continue
                self._batch = batch = iter(ready)
                if len(ready) == BATCH or has_events in ready:
                    return TAKE_EVENTS, 0, None
            now = monotonic() + offset
            for fd, events in batch:
                if fd not in plain:
                    return fd, events, None
                words[READER], slot = plain[fd]
                try:
                    request = page[: readv(fd, buffers)]
                except BlockingIOError:
                    continue
                except OSError:
                    request = b""
                try:
                    reply = answer(layouts, request, slot, now)
                except Exception:  # the server tries again, and reports it
                    reply = None
                if reply:
                    page[0] = 0  # strikes the request from the journal
                    try:
                        sent = write(fd, reply)
                    except OSError:
                        sent = 0
                    if sent != len(reply):
                        self._send_rest(fd, reply[sent:])
                        ends = 0.0  # the server may have woken a task
                elif request or self._clients[fd]:
                    return fd, events, request
                else:  # a batch has one event for each descriptor, so this one is done with
                    del self._clients[fd], plain[fd]
                    os.close(fd)
            self._batch = batch = None
            time_left = ends - monotonic()
        return None

    def _serve_kernel(self, kernel: socket.socket, now: float) -> bytes | None:
        """A request that is no hit, or no bytes if the socket has overflowed."""
        try:
            request, (sender, _) = kernel.recvfrom(READ_SIZE)
        except OSError as error:
            return b"" if error.errno == errno.ENOBUFS else None
        if sender:  # a process; only the kernel has port ID 0
            return None
        try:
            reply = self._answer(self._kernel_layouts, without_padding(request), 0, now)
        except Exception:  # the server tries again, and reports it
            reply = None
        if not reply:
            return request
        try:
            kernel.sendto(reply, (0, 0))
        except OSError:
            self._send_rest(kernel.fileno(), reply)
        return None


def accept(listener: socket.socket) -> tuple[int, bytes]:
    """A unix socket's next connection, which does not block, and its SO_PEERCRED bytes."""
    # `socket.accept` would build a `socket.socket`, which costs more than the rest of a request.
    fd, _ = listener._accept()  # type: ignore[attr-defined]
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    sock.setblocking(False)
    credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, CREDENTIALS.size)
    return sock.detach(), credentials

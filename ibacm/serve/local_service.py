"""Answers the kernel's own path requests: how IPoIB, SRP, Lustre and NFS reach the cache."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import socket
from collections.abc import Callable, Hashable, Iterable

import trio

from ibacm.base.context import Context
from ibacm.base.host import Host
from ibacm.cache.policy import Caller
from ibacm.resolve.requests import AddressRequest, Answer, PathRequest, Resolves
from libacm.addresses import Address
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Status

from ..kernel import ipoib, ls_messages, netlink
from ..kernel.netlink import Message
from .hits import Hits
from .server import Server

_BUFFER = 4 << 20  # room for some thousands of requests, as when a file system is mounted
_NOT_LISTENING = "not answering the kernel's path requests, which go to the SA instead: %s"
_REASONS: dict[int | None, str] = {
    errno.EPERM: "that needs CAP_NET_ADMIN",
    errno.EINVAL: "the kernel asks only in the initial network namespace",
    errno.EPROTONOSUPPORT: "the kernel has no RDMA netlink",
}


def _check_that_replies_count() -> None:
    """Reply to no request, and raise the kernel's refusal.

    A listener whose replies are refused delays each of the kernel's queries by two seconds.
    """
    with netlink.open_socket(netlink.RDMA) as sock:
        reply = Message(ls_messages.RESOLVE, ls_messages.FAILED | netlink.ACK)
        netlink.Requester(sock).exchange(reply)


def _say_why_not(error: OSError, log: logging.Logger) -> None:
    # A kernel without RDMA has nothing to ask, so nothing is lost.
    level = logging.INFO if error.errno == errno.EPROTONOSUPPORT else logging.WARNING
    log.log(level, _NOT_LISTENING, _REASONS.get(error.errno, error))


def open_socket(log: logging.Logger) -> socket.socket | None:
    """A socket for `serve_kernel`, or None with the reason logged."""
    try:
        _check_that_replies_count()
        return netlink.open_socket(netlink.RDMA, ls_messages.GROUP)
    except OSError as error:
        _say_why_not(error, log)
        return None


def _join(sock: socket.socket, log: logging.Logger) -> bool:
    try:
        _check_that_replies_count()
        netlink.make_room(sock, _BUFFER)
        netlink.set_membership(sock, ls_messages.GROUP, True)
    except OSError as error:
        _say_why_not(error, log)
        return False
    return True


async def serve_kernel(
    sock: socket.socket,
    resolver: Resolves,
    context: Context,
    server: Server,
    waiting: dict[Hashable, bytes] | None = None,
) -> None:
    """Run until cancelled. The socket may be systemd's, whose rights are not ours.

    `server` must be running: it reads the socket, and its hit loop answers what it can.
    `waiting` has the requests that an earlier process left, and from then on ours.
    """
    log, events = context.log, context.events
    sock.setblocking(False)
    service = LocalService(
        functools.partial(netlink.send, sock), resolver, context.host, log, waiting, server.hits
    )
    if not (context.options.kernel_requests and _join(sock, log)):
        # The kernel waits for any member of the group, and systemd may keep this socket open.
        try:
            netlink.set_membership(sock, ls_messages.GROUP, False)
        except PermissionError:  # before Linux 6.12, leaving needs CAP_NET_ADMIN too
            log.warning(
                "each of the kernel's path requests waits for a time-out; give the daemon"
                " CAP_NET_ADMIN, or remove ListenNetlink= from ibacm.socket"
            )
        service.decline_all(netlink.drain(sock).datagrams)
        await trio.sleep_forever()
    events.take()
    for key in list(waiting or ()):
        service.handle(service.waiting.pop(key))

    def take(request: bytes | None) -> None:
        if request is None:
            batch = netlink.pending(sock)
        else:
            batch = netlink.Batch([request], overrun=not request)
        if batch.overrun:
            log.warning("some of the kernel's path requests were lost; it asks the SA for those")
        events.take()  # IPoIB asks because of a port event, and keeps the path that it gets
        for datagram in batch.datagrams:
            service.handle(datagram)

    await server.serve_kernel(sock, take)


class LocalService:
    """Gives each request one reply. As in C, a malformed one is refused without being counted."""

    def __init__(
        self,
        send: Callable[[Message], None],
        resolver: Resolves,
        host: Host,
        log: logging.Logger,
        waiting: dict[Hashable, bytes] | None = None,
        hits: Hits | None = None,
    ) -> None:
        self._hits = hits
        self.waiting = {} if waiting is None else waiting  # one that is removed gets no reply
        self._send = send
        self._resolver = resolver
        self._host = host
        self._log = log

    def handle(self, datagram: bytes) -> None:
        for message in netlink.messages(datagram):
            if message.type == netlink.ERROR:
                self._log.info("the kernel refused a reply: %d", netlink.signed(message.body[:4]))
            elif message.type >> 10 == ls_messages.CLIENT:
                self.waiting[message.type, message.sequence] = bytes(message)
                try:
                    self._start(message)
                except Exception:
                    self._decline_after_fault(message)

    def decline_all(self, datagrams: Iterable[bytes]) -> None:
        """Send those that wait, and these too, to the SA now and not after their time-out."""
        for datagram in [*self.waiting.values(), *datagrams]:
            for message in netlink.messages(datagram):
                if message.type >> 10 == ls_messages.CLIENT:
                    with contextlib.suppress(OSError):
                        self._send(ls_messages.failure(message))
        self.waiting.clear()

    def _start(self, request: Message) -> None:
        if self._hits and (reply := self._hits.answer_kernel(bytes(request))):
            return self._reply(next(netlink.messages(reply)))
        try:
            query = ls_messages.parse_request(request)
            source = self._source(query) if isinstance(query, ls_messages.IpQuery) else None
        except (OSError, ValueError) as error:
            self._log.info("refused a request from the kernel: %s", error)
            self._reply(ls_messages.failure(request))
            return
        generation = self._hits.generation if self._hits else 0
        answered = functools.partial(self._answer, request, query, generation)
        if isinstance(query, ls_messages.PathQuery):
            port = query.device, query.port
            asked = PathRequest(query.path, device_port=port, caller=Caller.KERNEL)
            self._resolver.resolve(asked, answered)
        elif source:
            self._resolver.resolve(AddressRequest(query.ip, source, caller=Caller.KERNEL), answered)
        else:
            self._resolver.count_refusal(Status.ESRCADDR)
            answered(Answer(Status.ESRCADDR))

    def _answer(
        self, request: Message, query: ls_messages.Query, generation: int, answer: Answer
    ) -> None:
        """Never raises: the lookup that calls it has other requests to answer."""
        try:
            self._reply(_reply_for(request, query, answer))
            if self._hits and self._hits.generation == generation:
                _learn_shape(self._hits, request, query, answer)
        except Exception:
            self._decline_after_fault(request)

    def _decline_after_fault(self, request: Message) -> None:
        self._log.exception("internal error; declining the kernel's request")
        self._reply(ls_messages.failure(request))

    def _source(self, query: ls_messages.IpQuery) -> Address | None:
        """An address in the port and partition that the kernel means, of that family if any."""
        interface = ipoib.read_interface(query.interface_index)
        if interface is None:
            return None
        ours = self._host.interface_addresses()
        sources = [each.address for each in ours if interface.is_on(each.gid, each.pkey)]
        return min(sources, key=lambda source: source.type != query.ip.type, default=None)

    def _reply(self, reply: Message) -> None:
        if not self.waiting.pop((reply.type, reply.sequence), None):
            return
        try:
            self._send(reply)
        except OSError as error:
            self._log.warning("cannot reply to the kernel: %s", error)


def _learn_shape(hits: Hits, request: Message, query: ls_messages.Query, answer: Answer) -> None:
    def make_reply(path: bytes) -> bytes | None:
        reply = _reply_for(request, query, Answer(Status.SUCCESS, path))
        return None if reply.flags & ls_messages.FAILED else bytes(reply)

    if answer.entry and isinstance(query, ls_messages.PathQuery):
        datagram = bytes(request)
        if dgid := ls_messages.find_dgid(datagram, query.path.dgid):
            hits.learn_from_kernel(datagram, dgid, answer, make_reply, query.path.service_id)


def _reply_for(request: Message, query: ls_messages.Query, answer: Answer) -> Message:
    if answer.status != Status.SUCCESS or len(answer.path) != PATH_RECORD.size:
        return ls_messages.failure(request)
    path = PathRecord.from_bytes(answer.path)
    if isinstance(query, ls_messages.IpQuery):
        return ls_messages.gid_reply(request, path.dgid)
    if query.path.reversible and not path.reversible:
        return ls_messages.failure(request)
    return ls_messages.path_reply(request, answer.path, query.path.reversible)

"""Opening a socket to a daemon within a deadline, name lookup included."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
from typing import Any

from .errors import ServiceError, ServiceTimeout, ServiceUnavailable
from .services import Service, ServiceName, candidates
from .steps import Deadline, InThread, Pause, Ready, Steps

_BACKLOG_PAUSE = 0.005
# A missing socket file, or a machine without IPv6, says less than any other failure.
_UNINFORMATIVE = (errno.ENOENT, errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.ENETUNREACH)


def dial(name: ServiceName, deadline: Deadline) -> Steps[tuple[Service, socket.socket]]:
    """Try each address of each candidate in turn. Raises the most informative failure."""
    failures: list[tuple[Service, OSError]] = []
    for service in candidates(name):
        try:
            addresses = yield from _look_up(service, deadline)
        except OSError as error:
            failures.append((service, error))
            continue
        for tried, (family, address) in enumerate(addresses):
            try:
                share = deadline.share(len(addresses) - tried)
                return service, (yield from _connect(family, address, share))
            except OSError as error:
                failures.append((service, error))
    service, cause = min(failures, key=lambda failure: failure[1].errno in _UNINFORMATIVE)
    raise _explain(service, cause) from cause


def _look_up(service: Service, deadline: Deadline) -> Steps[list[tuple[int, Any]]]:
    if service.port is None:
        return [(socket.AF_UNIX, service.address)]
    for family in socket.AF_INET, socket.AF_INET6:
        with contextlib.suppress(OSError):
            socket.inet_pton(family, service.address)
            return [(family, (service.address, service.port))]

    results: list[list[tuple[int, Any]] | OSError] = []

    def ask() -> None:
        try:
            host = service.address.encode()  # as bytes, it is spared Python's IDNA rules
            found = socket.getaddrinfo(host, service.port, type=socket.SOCK_STREAM)
            results.append([(family, address) for family, _, _, _, address in found])
        except OSError as error:
            results.append(error)

    while not results and (seconds := deadline.left()):
        yield InThread(ask, seconds)
    if not results:
        raise OSError(errno.ETIMEDOUT, "the lookup of its name timed out")
    if isinstance(results[0], OSError):
        raise results[0]
    return results[0]


def _connect(family: int, address: Any, deadline: Deadline) -> Steps[socket.socket]:
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family))
        sock.setblocking(False)
        # A unix socket with a full backlog (the C daemon's is 0) offers nothing to wait on.
        while (code := sock.connect_ex(address)) == errno.EAGAIN and deadline.left():
            yield Pause(min(_BACKLOG_PAUSE, deadline.left()))
        while code == errno.EINPROGRESS:
            if is_ready(sock, writable=True, seconds=0):
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif seconds := deadline.left():
                yield Ready(sock, True, seconds)
            else:
                break
        if code in (errno.EAGAIN, errno.EINPROGRESS):
            code = errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        on_failure.pop_all()
        return sock


def is_ready(sock: socket.socket, writable: bool, seconds: float) -> bool:
    """By poll(), since select() cannot take a descriptor above 1,023."""
    poller = select.poll()
    poller.register(sock, select.POLLOUT if writable else select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def _explain(service: Service, cause: OSError) -> ServiceError:
    number = cause.errno or errno.ENAMETOOLONG  # Python gives an overlong socket path no errno
    if isinstance(cause, socket.gaierror):
        number, advice = errno.EHOSTUNREACH, "check the spelling of the host"
    elif number == errno.EMFILE:
        advice = "close some files or clients, or raise `ulimit -n`"
    elif number == errno.EACCES and service.port is None:
        advice = "check the permissions of the socket and its folders"
    elif service.port is None:
        advice = "is ibacm running? `ibacm --simulate 2` stands in where there is no InfiniBand"
    elif number == errno.ECONNREFUSED:
        advice = "check that ibacm runs there, with TCP on (`server_mode open`)"
    else:
        advice = "check that the host is up, and that no firewall is in the way"
    kind = ServiceTimeout if number == errno.ETIMEDOUT else ServiceUnavailable
    error = kind(number, f"cannot connect to {service.name}: {cause.strerror or cause}; {advice}")
    error.service = service.name
    return error

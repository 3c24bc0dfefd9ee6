"""What can go wrong. Every error has the errno that the C library sets."""

from __future__ import annotations

import errno

from .wire import Status


class AcmError(OSError):
    """Any failure of libacm. `status` is the daemon's status byte, if the daemon refused."""

    status: int | None = None


class InvalidRequest(AcmError, ValueError):
    """EINVAL: a bad argument, or a request that the daemon cannot make sense of."""


class NoPath(AcmError):
    """ENODATA: the subnet has no such path or, with `nodelay`, the cache has none yet."""


class ResolveTimeout(AcmError, TimeoutError):
    """ETIMEDOUT: the daemon gave up on the destination or on the SA."""


class BadSource(AcmError):
    """EADDRNOTAVAIL: no active endpoint of the daemon matches."""


class BadDestination(AcmError):
    """EADDRNOTAVAIL: the request names no usable destination."""


class NotConnected(AcmError):
    """ENOTCONN: the daemon's port is not on the fabric."""


class Overloaded(AcmError):
    """ENOMEM: the daemon or the SA is past one of its limits."""


class ServiceError(AcmError):
    """The daemon could not be reached, or did not answer properly."""

    service: str | None = None  # set if no connection could be made


class ServiceUnavailable(ServiceError, ConnectionError):
    """No connection could be made. The errno is that of `connect()`."""


class ServiceTimeout(ServiceError, TimeoutError):
    """ETIMEDOUT: the client's own time-out ran out."""


class ConnectionLost(ServiceError, ConnectionError):
    """ECONNRESET: the daemon hung up, even on a new connection."""


class ProtocolError(ServiceError):
    """EPROTO: the reply is not one that an ibacm sends."""


_SEE_ENDPOINTS = "`acme -e` lists the addresses and partitions that it has"
_REFUSALS: dict[int, tuple[type[AcmError], int, str]] = {
    Status.ENOMEM: (Overloaded, errno.ENOMEM, "the daemon or the SA is overloaded; try again"),
    Status.EINVAL: (InvalidRequest, errno.EINVAL, "it was refused as invalid; check its fields"),
    Status.ENODATA: (
        NoPath,
        errno.ENODATA,
        "no path is known; check that the destination is up and shares a partition with the source",
    ),
    Status.ENOTCONN: (
        NotConnected,
        errno.ENOTCONN,
        "the daemon is not on the fabric; check the port and the subnet manager with `ibstat`",
    ),
    Status.ETIMEDOUT: (
        ResolveTimeout,
        errno.ETIMEDOUT,
        "nobody answered; check the spelling, that ibacm runs there, and the subnet manager",
    ),
    Status.ESRCADDR: (
        BadSource,
        errno.EADDRNOTAVAIL,
        f"no active endpoint of the daemon matches; {_SEE_ENDPOINTS}",
    ),
    Status.ESRCTYPE: (InvalidRequest, errno.EINVAL, "the source is of a type that was refused"),
    Status.EDESTADDR: (
        BadDestination,
        errno.EADDRNOTAVAIL,
        "the destination is missing; give a LID or a GID other than zero",
    ),
    Status.EDESTTYPE: (
        InvalidRequest,
        errno.EINVAL,
        f"the daemon needs a source for this destination; {_SEE_ENDPOINTS}",
    ),
    # The C daemon leaks this errno as a status.
    errno.ENETUNREACH: (
        InvalidRequest,
        errno.EINVAL,
        "no IP route leads there; give a source, or check `ip route`",
    ),
}


def refusal(status: int, task: str, advice: str | None = None) -> AcmError:
    """The error for a reply's status. `task` completes "cannot ..."."""
    unknown = InvalidRequest, errno.EINVAL, f"the status was {status}; see the daemon's log"
    kind, number, usual_advice = _REFUSALS.get(status, unknown)
    error = kind(number, f"cannot {task}: {advice or usual_advice}")
    error.status = status
    return error


def bad_argument(problem: object) -> InvalidRequest:
    text = problem.strerror if isinstance(problem, AcmError) else str(problem)
    return InvalidRequest(errno.EINVAL, text)


def nonsense(problem: str) -> ProtocolError:
    return ProtocolError(
        errno.EPROTO, f"the reply is not an ibacm's ({problem}); check the address and the port"
    )

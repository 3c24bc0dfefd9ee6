"""Telling the user why hosts did not answer."""

from __future__ import annotations

import sys

from ..remote import is_refused
from ..terminal import complain
from .polling import Sample

OPEN_TCP = (
    "put `server_mode open` in /etc/rdma/ibacm_opts.cfg and run `acme restart` (drain a node to "
    "restart the C daemon or 0.1.0); under systemd, add a socket drop-in instead "
    "(`ListenStream=6125`; `ibacm --install-files` ships one as tcp.conf)"
)


def refusal_advice(some_answer: bool) -> str:
    """A refused connection looks the same whether the daemon is absent or its TCP port is off."""
    if some_answer:
        return (
            "other hosts answer, so ibacm is probably not running where the connection was "
            "refused; `acme doctor -S HOSTS` makes sure"
        )
    return (
        "where the connection was refused, either ibacm is not running or its TCP port is off, "
        f"as it is by default. To open it, {OPEN_TCP}"
    )


def advice_for(samples: list[Sample]) -> str:
    """Empty if no connection was refused."""
    if not any(is_refused(sample.error) for sample in samples):
        return ""
    return refusal_advice(some_answer=any(not sample.error for sample in samples))


class FailureLog:
    """Prints a host's reason on standard error, and again only if it has changed."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._has_advised = False

    def report(self, samples: list[Sample]) -> None:
        sys.stdout.flush()
        for sample in samples:
            if sample.error and self._reasons.get(sample.host) != sample.reason:
                complain(f"{sample.host}: {sample.reason}")
            self._reasons[sample.host] = sample.reason
        if not self._has_advised and (advice := advice_for(samples)):
            self._has_advised = True
            complain(advice)

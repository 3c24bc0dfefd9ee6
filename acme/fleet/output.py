"""What the fleet forms print alike: why hosts failed."""

from __future__ import annotations

import sys

from ..terminal import complain
from .polling import Sample

TCP_ADVICE = (
    "ibacm's TCP port is off by default. To open it, put `server_mode open` in "
    "/etc/rdma/ibacm_opts.cfg and restart ibacm; under systemd, add a socket drop-in instead "
    "(`ListenStream=6125`; `ibacm --install-files` ships one as tcp.conf)"
)


class Failures:
    """Gives a host's reason on standard error, and again only if it has changed."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._advised = False

    def tell(self, samples: list[Sample]) -> None:
        sys.stdout.flush()
        for sample in samples:
            if sample.error and self._reasons.get(sample.host) != sample.reason:
                complain(f"{sample.host}: {sample.reason}")
            self._reasons[sample.host] = sample.reason
        if not self._advised and any(sample.tcp_refused for sample in samples):
            self._advised = True
            complain(TCP_ADVICE)

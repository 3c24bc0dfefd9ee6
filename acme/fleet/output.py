"""What the fleet forms print alike: CSV that is safe to open, and why hosts failed."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterable

from libacm.addresses import printable

from ..terminal import complain
from .polling import Sample

TCP_ADVICE = (
    "ibacm's TCP port is off by default. To open it, put `server_mode open` in "
    "/etc/rdma/ibacm_opts.cfg and restart ibacm; under systemd, add a socket drop-in instead "
    "(`ListenStream=6125`; `ibacm --install-files` ships one as tcp.conf)"
)


def inert(text: str) -> str:
    """Text that no spreadsheet takes for a formula, even one that splits cells at semicolons."""
    text = printable(text).replace(";", r"\x3b")
    return f"'{text}" if text.lstrip(' "').startswith(("=", "+", "-", "@")) else text


def write_csv(rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([inert(str(cell)) for cell in row] for row in rows)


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

"""Node queries: what `acme status -S` and `acme doctor -S` may read over a client socket."""

from __future__ import annotations

import json

from libacm.wire import Status

from .. import __version__
from ..resolve.resolver import Resolver


class NodeQueries:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def answer(self, request: bytes) -> tuple[Status, bytes]:
        """The status and the body of the reply."""
        return Status.SUCCESS, json.dumps({"version": __version__}).encode()

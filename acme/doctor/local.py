"""What `acme doctor` knows of the node that it runs on."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
from pathlib import Path

import attrs
import trio

from ibacm.admin.schema import Status
from ibacm.config.load import load_config
from ibacm.config.options import ADDRESS_FILE, OPTIONS_FILE
from libacm.addresses import Address, Gid
from libacm.services import LOCAL_SOCKETS

from ..commands.hosts import host_of, read_adapters
from ..control import Control, Failure, NoControlSocket, NoDaemon
from ..remote import Node, read_node
from . import endpoints
from .endpoints import AnyStatus
from .findings import Finding
from .fleet import examine_node
from .pairs import check_all
from .path import Pair, check_path
from .peer import Destination, Explainer, Timeouts

_STATUS_TIMEOUT = 10.0
_PEER_TIMEOUT = 5.0
_LOOPBACK = "127.", "[::1]", "[::ffff:127.", "/"


class LocalNode:
    """Checks trust the daemon's status over this process, whose rights and Python may differ."""

    def __init__(
        self, control: Control, destinations: dict[str, Address], source: Address | None
    ) -> None:
        self.control = control
        self.destinations = destinations  # by the text that was typed
        self.source = source
        self.timeouts = Timeouts(min(control.timeout, _PEER_TIMEOUT), *[control.timeout] * 2)
        self.status: AnyStatus | None = None  # only a `NodeStatus` without the control socket
        self.absence: NoDaemon | None = None
        self._as_client: Node | None = None
        self._paths: dict[str, list[Finding]] | None = None
        self._fetching = threading.Lock()
        self.read_status()

    def read_status(self) -> None:
        """It blocks, and cannot be called in trio's thread."""
        timeout = min(self.control.timeout, _STATUS_TIMEOUT)
        try:
            self.status = attrs.evolve(self.control, timeout=timeout).status()
        except NoDaemon as absence:
            self.absence = absence
            if isinstance(absence, NoControlSocket):
                node = trio.run(read_node, self.control.service, timeout)
                self.status = None if node.is_legacy else node.status

    @property
    def full_status(self) -> Status | None:
        return self.status if isinstance(self.status, Status) else None

    @property
    def running(self) -> AnyStatus:
        """For the checks after that of the daemon."""
        assert self.status
        return self.status

    @functools.cached_property
    def bound_socket(self) -> str | None:
        """The client socket if it is a mount point, as it is when it is bound into a container."""
        paths = [self.control.service] if self.control.service else LOCAL_SOCKETS
        with contextlib.suppress(OSError):
            lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
            # The kernel writes a space, a tab, a newline and a backslash in octal.
            mounts = {
                line.split(b" ")[4].decode("unicode_escape").encode("latin-1") for line in lines
            }
            return next((p for p in paths if os.fsencode(os.path.realpath(p)) in mounts), None)
        return None

    @functools.cached_property
    def needs_verbs(self) -> bool:
        """By the daemon's options or, if none runs, by those that it would start with."""
        if self.status:
            return endpoints.uses_multicast(self.status)
        return load_config(OPTIONS_FILE, ADDRESS_FILE).options.addr_prot != "none"

    async def as_client(self) -> Node:
        """The daemon through its client socket, as jobs reach it. It is asked once."""
        if self._as_client is None:
            self._as_client = await examine_node(self.control.service, self.timeouts)
        return self._as_client

    async def paths(self) -> dict[str, list[Finding]]:
        """The findings for each destination. They are checked once."""
        if self._paths is None:
            self._paths = dict(zip(self.destinations, await self._check_paths()))
        return self._paths

    async def _check_paths(self) -> list[list[Finding]]:
        is_simulated, node = self.control.is_simulated, await self.as_client()
        listeners = self.full_status.listeners if self.full_status else []
        tcp_is_on = any(not each.startswith(_LOOPBACK) for each in listeners)
        explainer = Explainer(self.timeouts, not is_simulated, tcp_is_on, self._list_adapters)
        pairs = [
            Pair(node, Destination(label, (address,)), self.source)
            for label, address in self.destinations.items()
        ]
        if len(pairs) == 1:
            return [await check_path(pairs[0], explainer)]
        return await check_all(pairs, explainer)

    def _list_adapters(self) -> dict[Gid, str]:
        """Only root may have the SA list them. Threads call this, and share one fetch."""
        with self._fetching:
            return self._adapters

    @functools.cached_property
    def _adapters(self) -> dict[Gid, str]:
        with contextlib.suppress(Failure):
            adapters = read_adapters(self.control)
            return {Gid(each.gid): host for each in adapters if (host := host_of(each.description))}
        return {}

    @property
    def name(self) -> str:
        names = [text for each in self.running.endpoints for text in each.addresses]
        return names[0] if self.control.is_simulated else socket.gethostname()

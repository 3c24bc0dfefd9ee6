"""Every socket that the daemon listens on: inherited where it still fits, and otherwise opened."""

from __future__ import annotations

import collections
import logging
import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack

from ibacm.config.options import Options
from ibacm.serve import local_service

from .descriptors import Descriptors, Role, sort_unit_sockets
from .listeners import Listeners


class NodeSockets:
    """It takes its own from `inherited`. `cleanup` closes them."""

    def __init__(
        self,
        options: Options,
        under_systemd: bool,
        inherited: Descriptors,
        cleanup: ExitStack,
        log: logging.Logger,
    ) -> None:
        def take(role: Role) -> list[socket.socket]:
            fds = inherited.pop(role, [])
            return [cleanup.enter_context(socket.socket(fileno=fd)) for fd in fds]

        units, units_kernel = sort_unit_sockets(inherited.pop(Role.UNIT, []))
        self.listeners = Listeners(cleanup, log, spare=take(Role.LISTENER))
        if under_systemd:
            self.clients = self.listeners.adopt(units, options)
        else:
            self.clients = self.listeners.open(options)
        self.metrics = self.listeners.open_metrics(options, take(Role.METRICS))
        self.control = self.listeners.open_control()

        self.kernel = units_kernel or next(iter(take(Role.KERNEL)), None)
        self.kernel = self.kernel or local_service.open_socket(log)
        if self.kernel:
            cleanup.enter_context(self.kernel)
        for fd in inherited.pop(Role.KERNEL, []):  # the unit has gained one since
            os.close(fd)

        self.by_role = {
            Role.UNIT: _descriptors([*units, units_kernel]),
            Role.LISTENER: _descriptors(sock for sock in self.clients if sock not in units),
            Role.METRICS: _descriptors(self.metrics),
            Role.KERNEL: _descriptors([] if units_kernel else [self.kernel]),
        }

    def duplicates(self) -> Descriptors:
        """For the next program: these outlive `cleanup`."""
        copies = {role: [os.dup(fd) for fd in fds] for role, fds in self.by_role.items()}
        return collections.defaultdict(list, copies)


def _descriptors(sockets: Iterable[socket.socket | None]) -> list[int]:
    return [sock.fileno() for sock in sockets if sock]

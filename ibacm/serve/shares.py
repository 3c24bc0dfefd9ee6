"""Divides a limit on connections among the users of the node."""

from __future__ import annotations

import collections
import os
import socket

from ..kernel.socket_owner import CREDENTIALS, read_credentials, tcp_peer_user
from .connection import Client, as_socket

UNKNOWN = -1  # stands for every user that cannot be told, as on another machine


class Shares:
    """An eighth is for root. Any other user may hold as many as are still free of the rest.

    So one user gets at most half of the rest, and it takes many to leave a newcomer nothing.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held: collections.Counter[int] = collections.Counter()
        self._total = 0

    @property
    def uncontested(self) -> int:
        """While there are fewer connections than this, every user has room."""
        return self._unreserved // 2

    @property
    def _unreserved(self) -> int:
        return self.capacity - self.capacity // 8

    def has_room(self, user: int) -> bool:
        if user in (0, os.geteuid()):
            return self._total < self.capacity
        return self.held[user] < self._unreserved - self._total

    def add(self, user: int) -> None:
        self.held[user] += 1
        self._total += 1

    def remove(self, user: int) -> None:
        self.held[user] -= 1
        self._total -= 1
        if not self.held[user]:
            del self.held[user]


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a unix socket."""
    pid, user, _ = CREDENTIALS.unpack(read_credentials(sock))
    return pid, user


def user_of(client: Client) -> int:
    if client.user is None:
        with as_socket(client.fd) as sock:
            user = credentials(sock)[1] if sock.family == socket.AF_UNIX else tcp_peer_user(sock)
        client.user = UNKNOWN if user is None else user
    return client.user

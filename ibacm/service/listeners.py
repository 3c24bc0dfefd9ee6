"""The sockets that clients connect to, and the files under /run through which they find them."""

from __future__ import annotations

import errno
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ibacm.admin.protocol import CONTROL_SOCKET
from ibacm.config.options import Options

from .errors import ServiceError, trying_to

RUN_FOLDER = Path("/run")

# `ib_acme` looks for the first of each pair, librdmacm for the second, which links to it.
_SOCKET, _SOCKET_LINK = "ibacm-unix.sock", "ibacm.sock"
_PORT_FILE, _PORT_LINK = "ibacm-tcp.port", "ibacm.port"

_BACKLOG = 65535  # the kernel cuts it to net.core.somaxconn
_TCP_ADDRESSES = {"unix": (), "loop": ("127.0.0.1", "::1"), "open": ("0.0.0.0", "::")}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class Listeners:
    """Opens sockets and publishes files, all undone by `cleanup`. Use it only under the lock."""

    def __init__(self, cleanup: ExitStack, log: logging.Logger, folder: Path = RUN_FOLDER) -> None:
        self._cleanup = cleanup
        self._log = log
        self._folder = folder

    def open(self, options: Options) -> list[socket.socket]:
        """The unix socket, and TCP if `server_mode` asks for it."""
        self._remove(_PORT_FILE, _PORT_LINK, _SOCKET, _SOCKET_LINK)
        tcp = [
            sock
            for host in _TCP_ADDRESSES[options.server_mode]
            if (sock := self._listen_on_tcp(host, options.server_port))
        ]
        unix = self.listen_on_unix(_SOCKET)
        if tcp:
            self._publish_port(options.server_port, link=not options.acme_plus_kernel_only)
        if not options.acme_plus_kernel_only:
            self._link(_SOCKET_LINK, _SOCKET)
        return [unix, *tcp]

    def adopt(self, inherited: Sequence[socket.socket], options: Options) -> list[socket.socket]:
        """The sockets from systemd, whose files stay its own, and ours if it has no unix socket."""
        if options.server_mode != "unix":
            self._log.warning(
                "%s is ignored under systemd; open TCP with a drop-in for ibacm.socket, "
                "as ibacm(8) shows",
                options.line("server_mode"),
            )
        if options.acme_plus_kernel_only:
            self._log.warning(
                "acme_plus_kernel_only is ignored under systemd; set an empty Symlinks= "
                "in a drop-in for ibacm.socket"
            )
        # One that is left over would send librdmacm to a port where nobody listens.
        self._remove(_PORT_FILE, _PORT_LINK)
        for sock in inherited:
            self._cleanup.enter_context(sock)
            sock.listen(_BACKLOG)
        unix = [sock for sock in inherited if sock.family == socket.AF_UNIX]
        if any(map(_can_be_reached, unix)):
            return list(inherited)
        if unix:
            self._log.warning(
                "systemd's socket has lost its file, as when an ibacm was started by hand; "
                "making a new one, but restart ibacm.socket when the node is next drained"
            )
        return [*self.open(Options()), *inherited]

    def open_control(self) -> socket.socket | None:
        """Jobs need neither this nor the metrics, so a failure is only logged."""
        try:
            return self.listen_on_unix(CONTROL_SOCKET)
        except ServiceError as error:
            self._log.warning("no control socket: %s", error)
            return None

    def open_metrics(self, options: Options) -> list[socket.socket]:
        """One for each address that the host in `metrics_listen` has."""
        if options.metrics_listen is None:
            return []
        host, port = options.metrics_listen
        sockets = []
        try:
            with trying_to(f"look up {host}"):
                found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
            for address in dict.fromkeys(str(each[4][0]) for each in found):
                if sock := self._listen_on_tcp(address, port):
                    sockets.append(sock)
        except ServiceError as error:
            self._log.warning("metrics_listen: %s", error)
        return sockets

    def listen_on_unix(self, name: str) -> socket.socket:
        """A socket that anyone may connect to, in place of whatever had its name."""
        path = self._folder / name
        self._remove(name)
        with trying_to(f"listen on {path}"):
            sock = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(str(path))
            self._remove_at_exit(path)
            path.chmod(0o777)
            sock.listen(_BACKLOG)
        return sock

    def _listen_on_tcp(self, host: str, port: int) -> socket.socket | None:
        ipv6 = ":" in host
        with trying_to(f"listen on TCP port {port} of {host}"):
            try:
                family = socket.AF_INET6 if ipv6 else socket.AF_INET
                sock = self._cleanup.enter_context(socket.socket(family))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if ipv6:
                    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                sock.bind((host, port))
            except OSError as error:
                if not (ipv6 and error.errno in _NO_IPV6):
                    raise
                self._log.info("not listening on %s, since IPv6 is off", host)
                return None
            sock.listen(_BACKLOG)
        return sock

    def _publish_port(self, port: int, link: bool) -> None:
        path = self._folder / _PORT_FILE
        try:
            with path.open("x") as file:
                self._remove_at_exit(path)
                os.fchmod(file.fileno(), 0o644)
                file.write(f"{port}\n")
        except OSError as error:
            # Local clients still find the unix socket, unless an empty file misleads them.
            self._remove(_PORT_FILE)
            self._log.warning("cannot write %s: %s", path, error.strerror)
            return
        if link:
            self._link(_PORT_LINK, _PORT_FILE)

    def _link(self, name: str, target: str) -> None:
        path = self._folder / name
        with trying_to(f"make the link {path}"):
            path.symlink_to(target)
            self._remove_at_exit(path)

    def _remove(self, *names: str) -> None:
        for name in names:
            with trying_to(f"remove the left-over {self._folder / name}"):
                (self._folder / name).unlink(missing_ok=True)

    def _remove_at_exit(self, path: Path) -> None:
        ours = path.lstat()

        def remove() -> None:
            # ibacm.socket may have been started since, and have put its own there.
            with suppress(OSError):
                if os.path.samestat(ours, path.lstat()):
                    path.unlink()

        self._cleanup.callback(remove)


def _can_be_reached(listener: socket.socket) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(listener.getsockname()) not in (errno.ENOENT, errno.ECONNREFUSED)

"""The sockets that the daemon listens on, and the files under /run that lead clients to them."""

from __future__ import annotations

import collections
import errno
import logging
import os
import socket
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ibacm.admin.protocol import CONTROL_SOCKET
from ibacm.config.options import Options
from ibacm.kernel import ls_messages, netlink
from ibacm.serve import local_service

from .descriptors import Descriptors, Role, sort_unit_sockets
from .errors import ServiceError, trying_to

RUN_FOLDER = Path("/run")

# `ib_acme` looks for the first of each pair, librdmacm for the second, which links to it.
_SOCKET, _SOCKET_LINK = "ibacm-unix.sock", "ibacm.sock"
_PORT_FILE, _PORT_LINK = "ibacm-tcp.port", "ibacm.port"

_BACKLOG = 65535  # the kernel cuts it to net.core.somaxconn
_TCP_ADDRESSES = {"unix": (), "loop": ("127.0.0.1", "::1"), "open": ("0.0.0.0", "::")}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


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
        is_restart = bool(inherited[Role.JOURNAL])
        self.listeners = Listeners(
            cleanup, log, previous=take(Role.LISTENER), is_restart=is_restart
        )
        if under_systemd:
            self.clients = self.listeners.adopt(units, options)
        else:
            self.clients = self.listeners.open(options)
        self.metrics = self.listeners.open_metrics(options, take(Role.METRICS))
        self.control = self.listeners.open_control(take(Role.CONTROL))

        self.kernel = units_kernel or next(iter(take(Role.KERNEL)), None)
        if options.kernel_requests and not self.kernel:
            self.kernel = local_service.open_socket(log)
        if self.kernel:
            cleanup.enter_context(self.kernel)
        for fd in inherited.pop(Role.KERNEL, []):  # the unit has gained one since
            os.close(fd)

        self.by_role = {
            Role.UNIT: _descriptors([*units, units_kernel]),
            Role.LISTENER: _descriptors(sock for sock in self.clients if sock not in units),
            Role.METRICS: _descriptors(self.metrics),
            Role.CONTROL: _descriptors([self.control]),
            Role.KERNEL: _descriptors([] if units_kernel else [self.kernel]),
        }

    def stop_serving_kernel(self, waiting: dict[Hashable, bytes]) -> None:
        """Send its open requests to the SA now, unless ibacm.socket keeps them for a successor."""
        if not (self.kernel and self.by_role[Role.KERNEL]):
            return
        with suppress(OSError):  # the kernel then asks the SA after its time-out
            netlink.set_membership(self.kernel, ls_messages.GROUP, False)
            self.kernel.setblocking(False)
            datagrams = list(waiting.values())
            waiting.clear()
            while unread := netlink.pending(self.kernel).datagrams:
                datagrams += unread
            for datagram in datagrams:
                for request in netlink.messages(datagram):
                    if request.type == ls_messages.RESOLVE:
                        netlink.send(self.kernel, ls_messages.failure(request))

    def duplicates(self) -> Descriptors:
        """For the next program: these outlive `cleanup`."""
        copies = {role: [os.dup(fd) for fd in fds] for role, fds in self.by_role.items()}
        return collections.defaultdict(list, copies)


def _descriptors(sockets: Iterable[socket.socket | None]) -> list[int]:
    return [sock.fileno() for sock in sockets if sock]


class Listeners:
    """Opens sockets and publishes files, all undone by `cleanup`. Use it only under the lock."""

    def __init__(
        self,
        cleanup: ExitStack,
        log: logging.Logger,
        folder: Path = RUN_FOLDER,
        previous: Sequence[socket.socket] = (),
        is_restart: bool = False,
    ) -> None:
        """`previous` are the listeners for clients of the daemon that this one replaces."""
        self._cleanup = cleanup
        self._log = log
        self._folder = folder
        self._previous = list(previous)
        self._is_restart = is_restart
        self.accepted: list[int] = []  # clients that were queued at a listener that is now closed
        self._kept_files: set[str] = set()

    def keep_files(self, *, with_control: bool) -> None:
        """Leave the files at exit, since a successor gets their sockets."""
        self._kept_files = {_SOCKET, _SOCKET_LINK, _PORT_FILE, _PORT_LINK}
        if with_control:
            self._kept_files.add(CONTROL_SOCKET)

    def open(self, options: Options) -> list[socket.socket]:
        """The unix socket, and TCP if `server_mode` asks for it."""
        unix = self._reuse(_SOCKET, self._previous)
        addresses = [(host, options.server_port) for host in _TCP_ADDRESSES[options.server_mode]]
        if not unix:
            with self._fatal_unless_restarting():
                self._remove(_PORT_FILE, _PORT_LINK, _SOCKET, _SOCKET_LINK)
        tcp = []
        with self._fatal_unless_restarting():
            tcp = self._listen_on_all(addresses, self._previous, self.accepted)
        with self._fatal_unless_restarting():
            unix = unix or self._listen_on_unix(_SOCKET)
        is_linked = not options.acme_plus_kernel_only
        with self._fatal_unless_restarting():
            self._link(_SOCKET_LINK, _SOCKET, is_linked)
        with self._fatal_unless_restarting():
            has_port = bool(tcp) and self._publish_port(options.server_port)
            if not has_port:
                self._remove(_PORT_FILE)
            self._link(_PORT_LINK, _PORT_FILE, has_port and is_linked)
        return [unix, *tcp] if unix else tcp

    @contextmanager
    def _fatal_unless_restarting(self) -> Iterator[None]:
        """Giving up during a restart would kill every job that is connected."""
        try:
            yield
        except ServiceError as error:
            if not self._is_restart:
                raise
            self._log.error("%s; serving without it", error)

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
            return [*inherited, *self._previous]
        if unix:
            self._log.warning(
                "systemd's socket has lost its file, as when an ibacm was started by hand; "
                "making a new one, but restart ibacm.socket when the node is next drained"
            )
        return [*self.open(Options()), *inherited]

    def open_control(self, previous: list[socket.socket]) -> socket.socket | None:
        """Jobs need neither this nor the metrics, so a failure is only logged."""
        try:
            return self._reuse(CONTROL_SOCKET, previous) or self._listen_on_unix(CONTROL_SOCKET)
        except ServiceError as error:
            self._log.warning("no control socket: %s", error)
            return None

    def open_metrics(
        self, options: Options, previous: Sequence[socket.socket] = ()
    ) -> list[socket.socket]:
        """One for each address that the host in `metrics_listen` has."""
        addresses = []
        try:
            if options.metrics_listen:
                host, port = options.metrics_listen
                with trying_to(f"look up {host}"):
                    found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
                addresses = list(dict.fromkeys((str(each[4][0]), port) for each in found))
        except ServiceError as error:
            self._log.warning("metrics_listen: %s", error)
        try:
            return self._listen_on_all(addresses, previous)
        except ServiceError as error:
            self._log.warning("metrics_listen: %s", error)
            return []

    def _listen_on_unix(self, name: str) -> socket.socket:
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

    def _reuse(self, name: str, previous: list[socket.socket]) -> socket.socket | None:
        """Take the unix socket out of `previous`, if it still has its file."""
        for sock in previous:
            if sock.family == socket.AF_UNIX and _can_be_reached(sock):
                previous.remove(sock)
                self._remove_at_exit(self._folder / name)
                sock.listen(_BACKLOG)  # so that its peers see our PID
                return sock
        return None

    def _listen_on_all(
        self,
        addresses: Sequence[tuple[str, int]],
        previous: Sequence[socket.socket],
        queued: list[int] | None = None,
    ) -> list[socket.socket]:
        """Reuses `previous` listeners that fit. Closes the others, with their clients `queued`."""
        kept = {}
        for sock in previous:
            if (address := sock.getsockname()[:2]) in addresses:
                kept[address] = sock
            else:
                _close_listener(sock, queued)
        try:
            for address in addresses:
                if address not in kept and (opened := self._listen_on_tcp(*address)):
                    kept[address] = opened
        except ServiceError:
            for sock in kept.values():
                _close_listener(sock, queued)
            raise
        return list(kept.values())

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

    def _publish_port(self, port: int) -> bool:
        path = self._folder / _PORT_FILE
        fresh = path.with_suffix(".new")
        text = f"{port}\n".encode()
        try:
            if not (path.is_file() and path.read_bytes() == text):  # /run may be full
                fresh.unlink(missing_ok=True)
                with fresh.open("xb") as file:
                    os.fchmod(file.fileno(), 0o644)
                    file.write(text)
                fresh.replace(path)
        except OSError as error:
            # Local clients still find the unix socket.
            self._remove(fresh.name)
            self._log.warning("cannot write %s: %s", path, error.strerror)
            return False
        self._remove_at_exit(path)
        return True

    def _link(self, name: str, target: str, is_wanted: bool) -> None:
        path = self._folder / name
        with trying_to(f"make the link {path}"):
            # librdmacm looks only once, so a link that is right is never gone for a moment.
            if not (is_wanted and path.is_symlink() and os.readlink(path) == target):
                self._remove(name)
                if is_wanted:
                    path.symlink_to(target)
            if is_wanted:
                self._remove_at_exit(path)

    def _remove(self, *names: str) -> None:
        for name in names:
            with trying_to(f"remove the left-over {self._folder / name}"):
                (self._folder / name).unlink(missing_ok=True)

    def _remove_at_exit(self, path: Path) -> None:
        ours = path.lstat()

        def remove() -> None:
            if path.name in self._kept_files:
                return
            # ibacm.socket may have been started since, and have put its own there.
            with suppress(OSError):
                if os.path.samestat(ours, path.lstat()):
                    path.unlink()

        self._cleanup.callback(remove)


def check_tcp_port(host: str, port: int) -> None:
    """Raises `ServiceError` if the port is taken, or the host is not this one."""
    with trying_to(f"listen on TCP port {port} of {host}"):
        family, *_, address = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)


def _close_listener(listener: socket.socket, queued: list[int] | None) -> None:
    with listener, suppress(OSError):
        listener.setblocking(False)
        with suppress(BlockingIOError):
            while queued is not None:
                queued.append(listener.accept()[0].detach())
        listener.shutdown(socket.SHUT_RDWR)  # frees the port even while systemd holds a copy


def _can_be_reached(listener: socket.socket) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(listener.getsockname()) not in (errno.ENOENT, errno.ECONNREFUSED)

"""The checks of this node's daemon: that jobs reach it, and that it has the right addresses."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket
from pathlib import Path

import trio

import ibacm
import libacm
from ibacm.fabric.links import DEVICES
from libacm.addresses import Address
from libacm.services import LOCAL_SOCKETS, PORT_FILES

from ..control import NoControlSocket, NotOurs, Stuck
from ..fleet.polling import reason_for
from ..hosts.operands import guess
from ..subcommands import duration
from . import endpoints
from .findings import RESTART, Broken, Finding, note, skipped
from .local import LocalNode

# Where librdmacm's connection to 127.0.0.1 can arrive.
_LOOPBACK_LISTENERS = "127.0.0.1", "0.0.0.0", "[::]", "[::ffff:127.0.0.1]"
_RAISE_LIMIT = "raise the daemon's limit on open files (LimitNOFILE=, or `ulimit -n`)"
_ADD_ADDRESS = (
    "give the IPoIB interface that address, or add it to the address file and `acme reload`"
)


def check_daemon(node: LocalNode) -> Finding:
    if isinstance(node.absence, NotOurs):
        raise Broken(
            str(node.absence),
            "to switch to this one, drain the node (jobs that use the C daemon die when it stops),"
            " then `systemctl restart ibacm`; after pip, first run `ibacm --install-files /`",
        )
    if isinstance(node.absence, Stuck):
        raise Broken(
            "it has a socket, but does not answer",
            "`kill -CONT` it if `ps -C ibacm -o pid,stat` shows T; otherwise `systemctl restart"
            " ibacm`, which keeps running jobs connected only with the shipped unit",
        )
    if isinstance(node.absence, NoControlSocket):
        return _without_control_socket(node)
    if node.absence and node.bound_socket:
        raise Broken(
            f"no ibacm answers at {node.bound_socket}, which is bound in from the node: the daemon"
            " has stopped, or has a new socket since",
            "run `acme doctor` on the node; once the daemon runs there, start this container again",
        )
    status = node.full_status
    if node.absence or not status:
        raise Broken(
            f"no ibacm answers at {node.control.service or LOCAL_SOCKETS[0]}",
            "`systemctl start ibacm`, or `ibacm` as root; if it ends again, `ibacm -P` says why",
        )
    return Finding(
        f"ibacm {status.version}, PID {status.pid}, up {duration(status.uptime_seconds)}"
    )


def _without_control_socket(node: LocalNode) -> Finding:
    if not node.status:
        raise Broken(
            "a Python ibacm answers, but is too old to be checked without its control socket",
            "run `acme doctor` on the node itself",
        )
    daemon = f"ibacm {node.status.version}, up {duration(node.status.uptime_seconds or 0)}"
    if node.bound_socket:
        return Finding(
            f"{daemon}, outside this container; its socket is bound at {node.bound_socket}"
        )
    return note(
        f"{daemon}, serves jobs, but {node.control.address} is missing, so most of acme's"
        " subcommands cannot reach it. Unless this is a container, the daemon's log says why"
    )


def check_version(node: LocalNode) -> Finding | None:
    """acme is installed together with the daemon, unless it is in a container."""
    status, installed = node.full_status, ibacm.__version__
    if not status or status.simulated or node.bound_socket or status.version == installed:
        return None
    if endpoints.version_numbers(status.version) > endpoints.version_numbers(installed):
        return note(
            f"ibacm {status.version} is running, which is newer than this acme, {installed}"
        )
    raise Broken(
        f"an older program is running than is installed: ibacm {status.version}, not {installed}",
        "drain the node, and `systemctl restart ibacm`"
        if status.restarts is None
        else f"{RESTART}, which keeps running jobs connected, and says why if it is refused",
    )


async def check_clients(node: LocalNode) -> Finding:
    status = node.full_status
    if not status:
        return Finding("it has accepted this one")
    limits = status.client_limits
    if limits:
        limit = f"{limits.open_files:,} open files allow the daemon {limits.clients:,} clients"
        for user in limits.users_at_limit:
            raise Broken(
                f"{_user_name(user.uid)} holds {user.connections:,} connections, which is that"
                f" user's whole share, so further ones are refused ({limit})",
                f"end that user's idle processes, or {_RAISE_LIMIT}",
            )
        if status.clients >= limits.clients:
            raise Broken(f"{limit}, and all are taken", _RAISE_LIMIT)
    if error := (await node.as_client()).error:
        raise Broken(
            f"the daemon runs, with {status.clients:,} clients, but new ones cannot reach it:"
            f" {reason_for(error)}",
            f"{RESTART}, which keeps running jobs connected"
            if limits
            else "see its limit on open files, or drain the node and restart it",
        )
    return Finding(f"{status.clients:,} connected" + (f", of {limits.clients:,}" if limits else ""))


def _user_name(uid: int | None) -> str:
    if uid is None:
        return "an unknown user"
    with contextlib.suppress(KeyError):
        return f"user {pwd.getpwuid(uid).pw_name} ({uid})"
    return f"user {uid}"


def check_port_file(node: LocalNode) -> Finding:
    """librdmacm goes to TCP if there is a port file, and then never tries the unix socket."""
    if node.control.is_simulated:
        return skipped("librdmacm never uses a simulated daemon")
    folder, status = Path(node.control.address).parent, node.full_status
    port_files = [folder / os.path.basename(path) for path in PORT_FILES]
    if port := _port_in(port_files[-1]):
        if not status:
            return skipped(
                f"librdmacm goes to TCP port {port}; the daemon does not say if it listens"
            )
        if any(f"{host}:{port}" in status.listeners for host in _LOOPBACK_LISTENERS):
            return Finding(f"librdmacm finds the daemon at 127.0.0.1:{port}")
        raise Broken(
            f"{port_files[-1]} sends librdmacm to TCP port {port}, where the daemon does not"
            " listen, so jobs go without it",
            f"`rm -f {' '.join(map(str, port_files))}`",
        )
    ours, link = (folder / os.path.basename(path) for path in LOCAL_SOCKETS)
    if link.is_socket() and (not ours.exists() or link.samefile(ours)):
        return Finding(f"none; librdmacm finds the daemon at {link}")
    if node.bound_socket:
        raise Broken(
            f"the socket is bound at {node.bound_socket}, but librdmacm looks only at"
            f" {LOCAL_SOCKETS[1]}, so jobs go without it",
            f"bind it at {LOCAL_SOCKETS[1]}",
        )
    if not status:
        return note(f"none, and no {link}: librdmacm goes without the daemon")
    if status.under_systemd or endpoints.option(status, "acme_plus_kernel_only") == "yes":
        return note(f"none, and no {link}: as configured, librdmacm goes without the daemon")
    raise Broken(
        f"{link} does not lead to the daemon, so jobs go without it",
        f"`ln -sf {ours.name} {link}`",
    )


def _port_in(path: Path) -> int:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if digits := re.match(rb"\s*([0-9]+)", file.read(32)):
            return int(digits[1])
    return 0


async def check_source(node: LocalNode) -> Finding:
    status = node.running
    present = [f"{path.parents[1].name} port {path.name}" for path in DEVICES.glob("*/ports/*")]
    known = {name.lower() for name in (*present, *(port.port_name for port in status.ports))}
    for line in status.unserved_addresses:
        if present and line.port_name.lower() not in known:
            raise Broken(
                f"{line.address} is on {line.port_name}, but this node has only"
                f" {', '.join(sorted(present))}",
                endpoints.FIX_ADDRESS_FILE,
            )
    finding, addresses = endpoints.check_addresses(status), endpoints.addresses_of(status)
    if node.source:
        try:
            with libacm.Client(node.control.service, node.control.timeout) as client:
                client.perf(node.source)  # type: ignore[arg-type]
        except libacm.BadSource:
            raise Broken(
                f"the daemon has {addresses}, but not {node.source}", _ADD_ADDRESS
            ) from None
    elif len(node.destinations) == 1:
        ((label, address),) = node.destinations.items()
        if (await node.paths())[label][-1].check == "source":
            raise _no_route(node, label, address)
    return finding


def _no_route(node: LocalNode, label: str, destination: Address) -> Broken:
    addresses = endpoints.addresses_of(node.running)
    if not destination.is_ip:
        cause = f"the daemon has {addresses}, but not an address in the subnet of {destination}"
        return Broken(cause, _ADD_ADDRESS)
    routed = None if node.control.is_simulated else _routed_source(destination)
    route = f"leaves from {routed}" if routed else "is missing"
    by_name = "" if guess(label).format == "i" else f" (as in {label}-ib) or its name (-f n)"
    return Broken(
        f"the IP route to {destination} {route}, and the daemon has only {addresses}",
        f"use the peer's IPoIB address{by_name}, or fix the route (`ip route get {destination}`)",
    )


def _routed_source(destination: Address) -> str | None:
    """Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in str(destination) else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((str(destination), 9))
        return str(sock.getsockname()[0])
    return None


async def check_group(node: LocalNode) -> Finding:
    # A join that was under way has had time to finish.
    await trio.to_thread.run_sync(node.read_status)
    return endpoints.check_group(node.running)

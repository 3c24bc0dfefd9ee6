"""The links of `acme doctor` from the daemon to its multicast groups."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from pathlib import Path

import libacm
from ibacm.admin.protocol import Document
from libacm.addresses import Address
from libacm.services import LOCAL_SOCKETS, PORT_FILES

from ..control import NotOurs, Stuck
from ..subcommands import duration, endpoint_name, port_name
from .diagnosis import Broken, Finding, Patient, note, skipped
from .node import DEVICES

_RESTART = "`systemctl restart ibacm`"
_JOIN_PATIENCE = 3.0
# Where librdmacm's connection to 127.0.0.1 can arrive.
_LOOPBACK_LISTENERS = "127.0.0.1", "0.0.0.0", "[::]", "[::ffff:127.0.0.1]"


def check_daemon(patient: Patient) -> Finding:
    if isinstance(patient.absence, NotOurs):
        raise Broken(
            str(patient.absence), f"to switch to this one, `ibacm --install-files /` and {_RESTART}"
        )
    if isinstance(patient.absence, Stuck):
        raise Broken(
            "it has a socket, but does not answer",
            f"`kill -CONT` it if `ps -C ibacm -o pid,stat` shows T; otherwise {_RESTART}",
        )
    if patient.absence:
        raise Broken(
            f"no ibacm answers at {patient.control.service or LOCAL_SOCKETS[0]}",
            "`systemctl start ibacm`, or `ibacm` as root; if it ends again, `ibacm -P` says why",
        )
    try:
        patient.client.perf()
    except libacm.AcmError as error:
        cause = str(error.strerror).partition("; ")[0]
        raise Broken(f"it runs, but clients cannot reach it: {cause}", _RESTART) from None
    status = patient.status
    uptime = duration(status["uptime_seconds"])
    return Finding(f"ibacm {status['version']}, PID {status['pid']}, up {uptime}")


def check_port_file(patient: Patient) -> Finding:
    """librdmacm goes to TCP if there is a port file, and then never tries the unix socket."""
    if patient.control.is_simulated:
        return skipped("librdmacm never uses a simulated daemon")
    folder, listeners = Path(patient.control.address).parent, patient.status["listeners"]
    port_files = [folder / os.path.basename(path) for path in PORT_FILES]
    if port := _port_in(port_files[-1]):
        if any(f"{host}:{port}" in listeners for host in _LOOPBACK_LISTENERS):
            return Finding(f"librdmacm finds the daemon at 127.0.0.1:{port}")
        raise Broken(
            f"{port_files[-1]} sends librdmacm to TCP port {port}, where the daemon does not"
            " listen, so jobs go without it",
            f"`rm -f {' '.join(map(str, port_files))}`",
        )
    ours, link = (folder / os.path.basename(path) for path in LOCAL_SOCKETS)
    if link.is_socket() and (not ours.exists() or link.samefile(ours)):
        return Finding(f"none; librdmacm finds the daemon at {link}")
    if patient.status["under_systemd"] or patient.option("acme_plus_kernel_only") == "yes":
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


def check_source(patient: Patient) -> Finding:
    status = patient.status
    unserved = status["unserved_addresses"]
    for line in unserved:
        _check_line(line, status["ports"])
    idle = ", ".join(f"{line['address']} is on {port_name(line)}" for line in unserved)
    if not status["endpoints"]:
        raise Broken(
            f"the daemon has no address on an active port{idle and f' ({idle})'}",
            "correct the address file (`acme -A` writes a new one) and `acme reload`, or give the"
            " IPoIB interface an address",
        )
    addresses = ", ".join(text for each in status["endpoints"] for text in each["addresses"])
    if patient.destination and isinstance(patient.outcome, libacm.BadSource):
        raise _wrong_source(patient, addresses)
    if patient.source and not patient.destination:
        try:
            patient.client.perf(patient.source)  # type: ignore[arg-type]
        except libacm.BadSource:
            raise _wrong_source(patient, addresses) from None
    if idle:
        return note(f"{addresses}; but {idle}, which is not an active InfiniBand port")
    return Finding(addresses)


def _check_line(line: Document, ports: list[Document]) -> None:
    """A generated address file also lists the ports that are down or Ethernet."""
    name = port_name(line).lower()
    if any(port["active"] and port_name(port).lower() == name for port in ports):
        raise Broken(
            f"{line['address']} is in partition {line['pkey'] or 0:#06x}, which"
            f" {port_name(line)} is not a member of",
            "add the port to the SM's partitions.conf, or correct the address file and"
            " `acme reload`",
        )
    present = [f"{path.parents[1].name} port {path.name}" for path in DEVICES.glob("*/ports/*")]
    if present and name not in map(str.lower, [*present, *map(port_name, ports)]):
        raise Broken(
            f"{line['address']} is on {port_name(line)}, but this node has only"
            f" {', '.join(sorted(present))}",
            "correct the address file (`acme -A` writes a new one) and `acme reload`",
        )


def _wrong_source(patient: Patient, addresses: str) -> Broken:
    mend = "give the IPoIB interface that address, or add it to the address file and `acme reload`"
    source, destination = patient.source, patient.destination
    if source or not (destination and destination.is_ip):
        subject = source or f"an address in the subnet of {destination}"
        return Broken(f"the daemon has {addresses}, but not {subject}", mend)
    routed = None if patient.control.is_simulated else _routed_source(destination)
    way = f"leaves from {routed}" if routed else "is missing"
    return Broken(
        f"the IP route to {destination} {way}, and the daemon has only {addresses}",
        f"use the peer's IPoIB address, or mend the route (`ip route get {destination}`)",
    )


def _routed_source(destination: Address) -> str | None:
    """Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in str(destination) else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((str(destination), 9))
        return str(sock.getsockname()[0])
    return None


def check_group(patient: Patient) -> Finding:
    deadline = time.monotonic() + _JOIN_PATIENCE
    patient.read_status()
    while any(map(_is_outside, patient.status["endpoints"])) and time.monotonic() < deadline:
        if not any(each["joining"] for each in patient.status["endpoints"]):
            break
        time.sleep(0.1)
        patient.read_status()
    endpoints = patient.status["endpoints"]
    for endpoint in filter(_is_outside, endpoints):
        raise Broken(
            f"{endpoint_name(endpoint)}: {endpoint['group_problem']}",
            f"choose a min_mtu (now {patient.option('min_mtu')}) and a min_rate (now"
            f" {patient.option('min_rate')}) that every link can carry, the same on all nodes,"
            f" and {_RESTART}; the SM's log has its reason",
        )
    return Finding(
        f"joined {', '.join(dict.fromkeys(each['group']['mgid'] for each in endpoints))}"
    )


def _is_outside(endpoint: Document) -> bool:
    return bool(endpoint["group_problem"] or not endpoint["group"])

"""`acme -A` and `acme -O`: write the address and options files. Neither needs pyverbs."""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path

from ibacm.config.addresses import AddressLine, default_addresses, short_name
from ibacm.config.options import CONFIG_FOLDER
from ibacm.fabric.interface import DeviceInfo
from ibacm.fabric.slots import adapter_slots, place
from ibacm.install.shipped import shipped_text
from ibacm.topology.numbering import PortNumbering
from libacm.addresses import printable

from ..terminal import complain

SYSFS_DEVICES = Path("/sys/class/infiniband")

_FAILED = -1  # the C program's status


def generate(
    address_file: str | None, options_file: str | None, folder: str | None, verbose: bool
) -> int:
    """Write each file that is named, within `folder`, and stop at the first failure."""
    folder = folder or CONFIG_FOLDER
    if address_file is not None:
        if verbose:
            print("Generating", printable(f"{folder}/{address_file}"))
        if not short_name(socket.gethostname()):
            complain("this node has no host name yet, and its addresses are made from that")
            return _FAILED
        lines = "".join(f"{line}\n" for line in _addresses())
        if not lines:
            complain(f"no InfiniBand port in {SYSFS_DEVICES}; is the adapter's driver loaded?")
            return _FAILED
        if not _write("address", folder, address_file, f"{_sample('ibacm_addr.cfg')}\n{lines}"):
            return _FAILED
        if verbose:
            print(lines, end="")
    if options_file is not None:
        if verbose:
            print("Generating", printable(f"{folder}/{options_file}"))
        if not _write("option", folder, options_file, _sample("ibacm_opts.cfg")):
            return _FAILED
    return 0


def _addresses() -> list[AddressLine]:
    """Ethernet ports get no line, but use up a number as they do in C and in the daemon."""
    slots = adapter_slots()
    counts = {
        place(DeviceInfo(each.name, each.name), each, slots): len(list(each.glob("ports/*")))
        for each in SYSFS_DEVICES.glob("*")
    }
    ports, infiniband, active = PortNumbering().ports(counts), [], []
    for port in filter(None, ports):
        folder = SYSFS_DEVICES / port[0] / "ports" / str(port[1])
        with suppress(OSError):  # a device may go at any time
            if (folder / "link_layer").read_text().strip() == "InfiniBand":
                infiniband.append(port)
                if (folder / "state").read_text().strip().endswith(": ACTIVE"):
                    active.append(port)
    lines = default_addresses(socket.gethostname(), ports, next(iter(active or infiniband), None))
    return [line for line in lines if (line.device, line.port) in infiniband]


def _sample(name: str) -> str:
    return shipped_text(f"rdma/{name}")


def _write(kind: str, folder: str, name: str, text: str) -> bool:
    try:
        path = Path(folder, name)
        if not Path(name).is_absolute():
            Path(folder).mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        print(f"Failed to open {kind} configuration file: {error.strerror}")
        return False
    return True

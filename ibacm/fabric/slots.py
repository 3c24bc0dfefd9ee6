"""The PCI functions of the node's adapters, which are known before any driver has loaded."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import attrs

from .interface import DeviceInfo

PCI_DEVICES = Path("/sys/bus/pci/devices")

# PCI classes: InfiniBand controller, fabric controller (Omni-Path), and the older serial bus class.
_INFINIBAND = frozenset([0x0207, 0x0208, 0x0C06])
_ETHERNET = 0x0200


def adapter_slots() -> list[str]:
    """The addresses of the InfiniBand functions, and of their vendors' Ethernet functions.

    They are in the order in which the kernel found them, as a driver that probes them one by one
    numbers them. That is not the order of the addresses on every machine, but sysfs gives out its
    inode numbers in that order. Virtual functions come and go, so they are left out.
    """
    found = []
    for folder in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError, ValueError):  # it has just been removed
            kind = int((folder / "class").read_text(), 16) >> 8
            if (kind == _ETHERNET or kind in _INFINIBAND) and not (folder / "physfn").exists():
                vendor = (folder / "vendor").read_text()
                found.append((folder.stat().st_ino, folder.name, vendor, kind))
    vendors = {vendor for *_, vendor, kind in found if kind in _INFINIBAND}
    return [slot for _, slot, vendor, _ in sorted(found) if vendor in vendors]


def place(device: DeviceInfo, folder: Path, slots: list[str]) -> DeviceInfo:
    """Add the slot of the device with this folder in /sys/class/infiniband, if it has one."""
    slot = (folder / "device").resolve().name
    if slot not in slots:
        return device
    return attrs.evolve(device, slot=slot, earlier_slots=tuple(slots[: slots.index(slot)]))


def in_natural_order(names: Iterable[str]) -> list[str]:
    """mlx5_2 comes before mlx5_10."""
    return sorted(names, key=lambda name: re.sub("[0-9]+", lambda n: n[0].zfill(10), name))

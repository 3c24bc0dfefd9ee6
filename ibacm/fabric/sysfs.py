"""What /sys/class says about a device.

libibverbs keeps using the name that a device had when it first saw it. udev renames devices just
after they appear, so whatever depends on the name is read here instead.
"""

from __future__ import annotations

import os
from pathlib import Path

from .interface import FabricError


class Sysfs:
    def __init__(self, root: str | Path = "/sys/class") -> None:
        self._root = Path(root)

    def device_name(self, uverbs: str, last_known: str) -> str:
        """Today's name of the device behind a node such as `uverbs0`."""
        try:
            return _read(self._root / "infiniband_verbs" / uverbs / "ibdev")
        except OSError:
            return last_known

    def incarnation(self, uverbs: str) -> int:
        """A number that differs for the next device to get this node."""
        try:
            return (self._root / "infiniband_verbs" / uverbs).stat().st_ino
        except OSError:
            return 0

    def pkeys(self, device: str, port: int, count: int) -> tuple[int, ...]:
        folder = f"{self._root}/infiniband/{device}/ports/{port}/pkeys"
        try:
            return tuple(int(_read(f"{folder}/{index}"), 16) for index in range(count))
        except (OSError, ValueError) as error:
            raise FabricError(f"cannot read the P_Keys of {device} port {port}: {error}") from None

    def is_xdr(self, device: str, port: int) -> bool:
        """The file holds a text such as `800 Gb/sec (4X XDR)`."""
        try:
            return "XDR" in _read(f"{self._root}/infiniband/{device}/ports/{port}/rate")
        except OSError:  # the port is down
            return False

    def umad_node(self, device: str, port: int) -> str:
        for folder in self._root.glob("infiniband_mad/umad*"):
            try:
                if _read(folder / "ibdev") == device and _read(folder / "port") == str(port):
                    return f"/dev/infiniband/{folder.name}"
            except OSError:
                continue  # another device, on its way out
        raise FabricError(f"{device} port {port} has no umad device; run `modprobe ib_umad`")


def _read(path: str | Path) -> str:
    # A P_Key table is a file for each entry, and a buffered `open` costs several times as much.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fsdecode(os.read(descriptor, 256).strip())
    finally:
        os.close(descriptor)

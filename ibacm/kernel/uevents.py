"""The driver model's announcements of RDMA devices."""

from __future__ import annotations

import os

import attrs

KERNEL_GROUP = 1  # udev repeats them in group 2

DEVICE = "infiniband"
# The character devices go first, while a removal still waits for those who hold them open.
_SUBSYSTEMS = (DEVICE, "infiniband_verbs", "infiniband_mad")
_ACTIONS = ("add", "remove", "move")


@attrs.frozen
class Uevent:
    action: str
    subsystem: str
    name: str
    old_name: str  # empty unless it moved


def parse_uevent(datagram: bytes) -> Uevent | None:
    """None unless an RDMA device, or a character device of one, came, went or was renamed."""
    pairs = (line.partition("=") for line in os.fsdecode(datagram).split("\0")[1:])
    values = {key: value for key, _, value in pairs}
    if values.get("SUBSYSTEM") not in _SUBSYSTEMS or values.get("ACTION") not in _ACTIONS:
        return None
    name, old_name = (os.path.basename(values.get(key, "")) for key in ("DEVPATH", "DEVPATH_OLD"))
    return Uevent(values["ACTION"], values["SUBSYSTEM"], name, old_name)

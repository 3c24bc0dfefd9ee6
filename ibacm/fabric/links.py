"""The state of each InfiniBand port, from sysfs. Reading it needs no rights and no pyverbs."""

import contextlib
from pathlib import Path

import attrs

DEVICES = Path("/sys/class/infiniband")


@attrs.frozen
class Link:
    device: str
    port: int
    state: str  # DOWN, INIT, ARMED or ACTIVE
    physical_state: str = ""
    lid: int = 0
    sm_lid: int = 0

    @property
    def port_name(self) -> str:
        return f"{self.device} port {self.port}"


def read_links() -> list[Link]:
    links = []
    for folder in sorted(DEVICES.glob("*/ports/*")):
        with contextlib.suppress(OSError, ValueError, IndexError):
            names = "link_layer", "state", "phys_state", "lid", "sm_lid"
            layer, state, physical, lid, sm_lid = (
                (folder / name).read_text().split()[-1] for name in names
            )
            if layer == "InfiniBand":
                port = folder.parents[1].name, int(folder.name)
                links.append(Link(*port, state, physical, int(lid, 16), int(sm_lid, 16)))
    return links

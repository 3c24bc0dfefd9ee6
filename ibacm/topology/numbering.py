"""Numbers the node's ports for the default names HOST-1, HOST-2 and so on.

The adapters count in the order of their PCI slots, and then those without one (virtual functions,
software devices) in the order of their names. An adapter that has not come yet, or has gone, keeps
its numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from ..fabric.interface import DeviceInfo
from ..fabric.slots import in_natural_order


class PortNumbering:
    def __init__(self) -> None:
        # How many ports each adapter has, or 0 until it has been opened.
        self._by_slot: dict[str, int] = {}
        self._by_name: dict[str, int] = {}
        self._names: dict[Hashable, str] = {}  # of the devices in `_by_name`, to follow a rename

    def ports(self, port_counts: Mapping[DeviceInfo, int]) -> list[tuple[str, int] | None]:
        """The device and port with each number from 1, or None where the adapter is absent.

        `port_counts` has the devices that are present, with 0 for one that cannot be opened.
        """
        self._note(port_counts)
        present = {each.slot or each.name: each.name for each, n in port_counts.items() if n}
        counts = {**self._by_slot, **self._by_name}
        # An adapter that has never been seen is probably of the same model as most others.
        known = sorted(filter(None, counts.values()))
        usual = max(known, key=known.count, default=1)
        return [
            (present[place], port + 1) if place in present else None
            for place in [*self._by_slot, *in_natural_order(self._by_name)]
            for port in range(counts[place] or usual)
        ]

    def _note(self, port_counts: Mapping[DeviceInfo, int]) -> None:
        names = {device.key: device.name for device in port_counts if not device.slot}
        for key in names.keys() & self._names.keys():
            if names[key] != self._names[key]:
                self._by_name.pop(self._names[key], None)
        self._names = names
        for device, count in port_counts.items():
            for slot in device.earlier_slots:
                self._by_slot.setdefault(slot, 0)
            counts = self._by_slot if device.slot else self._by_name
            place = device.slot or device.name
            counts[place] = count or counts.get(place, 0)

    def dump(self) -> list[Any]:
        return [self._by_slot, self._by_name]

    def restore(self, saved: list[Any]) -> None:
        self._by_slot, self._by_name = (
            {place: int(count) for place, count in counts.items()} for counts in saved
        )

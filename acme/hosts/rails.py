"""Which of a host's ports has which of its daemon's default names.

A daemon puts HOST on its first active port, and HOST-1, HOST-2... on every port. It also counts
Ethernet ports and those that are down, which the SA does not list. So a port's number comes from
its device's index, or else from this node's port of the same description.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ibacm.admin.schema import Adapter

_INDEXED = re.compile(r"(mlx[45]_|hfi1_|mthca|qib|ibsim|(?i:hca)[-_]?)([0-9]+)")


class Rail(NamedTuple):
    adapter: Adapter
    devices: tuple[str, ...]  # as its description names them

    @property
    def label(self) -> str:
        return f"{'+'.join(self.devices)}/{self.adapter.port}"

    def is_called(self, wanted: str) -> bool:
        """Whether `--adapter` may call it so."""
        devices = self.devices or ("",)
        return any(wanted in (each, f"{each}/{self.adapter.port}") for each in devices)


def numbers_of(rails: Sequence[Rail], our_numbers: Mapping[str, int]) -> list[int] | None:
    """The N of each port's HOST-N, or None if that is unclear. `our_numbers` are by label."""
    numbers = _from_indexes(rails) or [our_numbers.get(rail.label, 0) for rail in rails]
    return numbers if min(numbers) > 0 and len(set(numbers)) == len(rails) else None


def _from_indexes(rails: Sequence[Rail]) -> list[int] | None:
    """Each driver counts from 0, so this works only for adapters of one kind."""
    matches = [next(filter(None, map(_INDEXED.fullmatch, each.devices)), None) for each in rails]
    kinds = {(match and match[1], rail.adapter.port_count) for match, rail in zip(matches, rails)}
    if len(kinds) > 1 or not all(matches):
        return None
    # An older daemon does not give the count.
    count = rails[0].adapter.port_count or max(rail.adapter.port for rail in rails)
    return [
        (int(match[2]) - match[1].lower().startswith("hca")) * count + rail.adapter.port
        for match, rail in zip(filter(None, matches), rails)
    ]

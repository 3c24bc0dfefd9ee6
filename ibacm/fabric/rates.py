"""A link's path-record rate, from the width and speed that its port reports."""

from __future__ import annotations

from libacm.path import RATE_GBPS

# The kernel reports XDR as NDR in `active_speed`, which is one byte.
NDR, XDR = 128, 256

_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
# SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR and XDR, in Gb/s a lane.
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, NDR: 100, XDR: 200}


def rate_code(width: int, speed: int) -> int:
    """The fastest rate that the link can carry, or 0 for an unknown width or speed."""
    gbps = _LANES.get(width, 0) * _LANE_GBPS.get(speed, 0)
    fitting = [code for code, rate in RATE_GBPS.items() if rate <= gbps]
    return max(fitting, key=RATE_GBPS.__getitem__, default=0)

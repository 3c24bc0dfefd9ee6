"""The host and the device that a node description names.

A description is whatever that node's root wrote. It counts only if it is a plain host name, alone
or with words that describe an adapter. So the vendors' defaults, such as "MT4123 ConnectX6
Mellanox Technologies", name no host.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ibacm.config.addresses import short_name

from .operands import guess

_HOST = re.compile(r"(?![0-9.]+$)[A-Za-z0-9][\w.-]*", re.ASCII)
# The names that drivers give, udev's names by slot or GUID, and "HCA-1" from NVIDIA's openibd.
_USUAL_DEVICE = re.compile(
    r"(?:mlx[45]|hfi1)_\w+|(?:mthca|qib|ib)[0-9]+|(?:ib|roce)(?:[Ppso][0-9]\w*|x[0-9a-f]{16})"
    r"|op[Pp][0-9]\w*|(?i:hca)[-_]?[0-9]+",
    re.ASCII,
)
_RENAMED_DEVICE = re.compile(r"[a-z]+(?:[0-9_]|-[0-9])[\w-]*", re.ASCII)
# What scripts add: a port, or as on Exadata, S or C for the server's kind and its IP addresses.
_REMARK = re.compile(r"(?i:hca|port[0-9]*|p[0-9]+)|[SC]|[0-9.]+")
_SEPARATORS = re.compile(r"[ :/,()\[\]]+")


class Description(NamedTuple):
    host: str
    devices: tuple[str, ...]  # as in "node7 HCA-1 (mlx5_0)", there may be several names for it


def read_description(text: str) -> Description | None:
    """None if it names no host."""
    host, *words = _SEPARATORS.split(text.strip().rstrip(")]"))
    if not _HOST.fullmatch(host) or guess(host).format != "n":
        return None
    # With an empty host name, rdma-ndd writes only the device.
    if not short_name(host) or (_is_usual(host) and not words):
        return None
    devices = tuple(word for word in words if not _REMARK.fullmatch(word))
    if not all(_is_usual(word) or _RENAMED_DEVICE.fullmatch(word) for word in devices):
        return None
    if len(devices) > 1 and not all(map(_is_usual, devices)):
        return None  # one of them may be the host, as in "rack1 node7 mlx5_0"
    if words and not devices:
        return None
    if _is_usual(host) and not any(map(_is_usual, devices)):
        return None  # the host may come last
    return Description(host, devices)


def _is_usual(device: str) -> bool:
    return _USUAL_DEVICE.fullmatch(device) is not None

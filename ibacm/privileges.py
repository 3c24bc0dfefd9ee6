"""What this process may do."""

from __future__ import annotations

import contextlib
import os
import re
import resource

_BITS = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13, "CAP_IPC_LOCK": 14}


def capabilities() -> list[str]:
    """Those in effect, of the three that the daemon has a use for. Without /proc, a guess."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"^CapEff:\s*(\w+)", status.read(), re.MULTILINE):
            return [name for name, bit in _BITS.items() if int(found[1], 16) >> bit & 1]
    return list(_BITS) if os.geteuid() == 0 else []


def locked_memory_limit() -> int | None:
    """In bytes; None if unlimited. The hard limit, to which the daemon raises the soft one."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if hard == resource.RLIM_INFINITY else hard

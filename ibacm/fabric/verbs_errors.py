"""pyverbs' failures, as the one-line errors that the back end promises."""

from __future__ import annotations

import errno
import os
import resource
from typing import Any

from pyverbs.pyverbs_error import PyverbsError

from .interface import FabricError, LockedMemoryRefused
from .verbs_native import abandon


def error_code(error: Exception) -> int:
    """The errno behind an error, or 0. pyverbs gives -1 for none, and negates some."""
    code = getattr(error, "error_code", None) or getattr(error, "errno", None) or -1
    return 0 if code == -1 else abs(code)


class explained:
    """Raises `FabricError("cannot <action>: <why>")` for whatever fails inside.

    Every datagram passes through several, and a generator would cost three times as much.
    """

    __slots__ = ("_action", "_pins_memory")

    def __init__(self, action: str, *, pins_memory: bool = False) -> None:
        self._action = action
        self._pins_memory = pins_memory

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, (PyverbsError, OSError)):
            return
        code = error_code(error)
        message = f"cannot {self._action}: {os.strerror(code) if code else error}"
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        is_short = code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY
        if self._pins_memory and is_short:
            raise LockedMemoryRefused(
                f"{message}; raise the limit on locked memory, now {limit // 1024} KiB "
                "(`ulimit -l`, or LimitMEMLOCK= under systemd), or lower recv_depth"
            ) from None
        raise FabricError(message) from None


def release(wrapper: Any) -> None:
    """Close a pyverbs object. If that fails, closing the device frees it in the kernel."""
    try:
        wrapper.close()
    except PyverbsError:
        abandon(wrapper)

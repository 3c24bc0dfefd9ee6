"""pyverbs' failures, as the one-line errors that the back end promises."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
from collections.abc import Iterator
from typing import Any

from pyverbs.pyverbs_error import PyverbsError

from .interface import FabricError
from .verbs_native import abandon


def error_code(error: Exception) -> int:
    """The errno behind an error, or 0. pyverbs gives -1 for none, and negates some."""
    code = getattr(error, "error_code", None) or getattr(error, "errno", None) or -1
    return 0 if code == -1 else abs(code)


@contextlib.contextmanager
def explained(action: str, *, pins_memory: bool = False) -> Iterator[None]:
    """Raise `FabricError("cannot <action>: <why>")` for whatever fails inside."""
    try:
        yield
    except (PyverbsError, OSError) as error:
        code = error_code(error)
        message = f"cannot {action}: {os.strerror(code) if code else error}"
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if pins_memory and code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
            message += (
                f"; raise the limit on locked memory, now {limit // 1024} KiB (`ulimit -l`, "
                "or LimitMEMLOCK= under systemd), or lower recv_depth"
            )
        raise FabricError(message) from None


def release(wrapper: Any) -> None:
    """Close a pyverbs object. If that fails, closing the device frees it in the kernel."""
    try:
        wrapper.close()
    except PyverbsError:
        abandon(wrapper)

"""Importing pyverbs, and saying why that fails on a node that seems to have it."""

from __future__ import annotations

import logging
import re
import sys
from pathlib import Path

from .device import LinuxDevice
from .interface import FabricUnavailable

OLDEST_PYVERBS = 32

_SYSTEM = Path("/usr")
# An extension module's name has the version of the Python that it was built for.
_MODULES = "lib*/python3*/*-packages/pyverbs/device.cpython-3*.so"


class PyverbsUnavailable(FabricUnavailable):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = (
            f"{remedy}; or set `addr_prot none`, which needs no pyverbs;"
            " or try `ibacm --simulate 4`, which needs no InfiniBand"
        )
        super().__init__(f"{cause}: {self.remedy}")


def load_pyverbs() -> type[LinuxDevice]:
    """The device class that uses it."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        from pyverbs.device import Context

        # pyverbs has no version to ask for. This is the newest of its methods that we call.
        if not hasattr(Context, "query_gid_table"):
            raise PyverbsUnavailable(
                f"the pyverbs in {sys.executable} is older than version {OLDEST_PYVERBS}",
                "upgrade the package python3-pyverbs",
            )
        from .verbs_device import VerbsDevice
    except ImportError as error:
        raise _diagnose(error) from None
    finally:
        # Importing pyverbs makes the root logger print to standard error.
        root.handlers[:] = handlers
        root.setLevel(level)
    return VerbsDevice


def _diagnose(error: ImportError) -> PyverbsUnavailable:
    cause = f"cannot load pyverbs in {sys.executable} ({error})"
    installed = {int(re.findall(r"-3(\d*)", file.name)[0]) for file in _SYSTEM.glob(_MODULES)}
    ours = sys.version_info.minor
    if not installed:
        return PyverbsUnavailable(cause, "install the package python3-pyverbs")
    if ours not in installed:
        theirs = max(installed)
        cause += f"; python3-pyverbs is installed for Python 3.{theirs}, and this is 3.{ours}"
        if theirs < 9:
            return PyverbsUnavailable(cause, f"build pyverbs for Python 3.{ours}")
        return PyverbsUnavailable(cause, f"run ibacm with Python 3.{theirs}")
    if isinstance(error, ModuleNotFoundError):
        return PyverbsUnavailable(
            f"{cause}; python3-pyverbs is installed for the system's Python 3.{ours}",
            "use that Python, or a virtual environment made from it with --system-site-packages",
        )
    return PyverbsUnavailable(cause, "install the python3-pyverbs that matches this libibverbs")

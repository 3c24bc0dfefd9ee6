"""Compile the hit loop, with warnings as errors: build_hit_loop.py [OUTPUT [CFLAGS...]]

With no arguments it builds in the source tree, where both of the tests' Pythons load it.
"""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "ibacm"
SOURCE = PACKAGE / "serve/_hit_loop.c"
IN_PLACE = SOURCE.with_suffix(".abi3.so")
_VERSION_FILE = PACKAGE / "__init__.py"


def version_macro() -> tuple[str, str]:
    return "IBACM_VERSION", '"{}"'.format(runpy.run_path(str(_VERSION_FILE))["__version__"])


def build(output: Path, *flags: str) -> None:
    fresh = output.with_suffix(f".{os.getpid()}.so")  # a running daemon may have the old one mapped
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    command += ["-isystem", sysconfig.get_path("include"), "-D{}={}".format(*version_macro())]
    subprocess.run([*command, *flags, "-o", fresh, SOURCE], check=True)
    fresh.replace(output)


def update() -> None:
    """Build in the source tree, unless the binary there is up to date."""
    changed = max(file.stat().st_mtime for file in (SOURCE, _VERSION_FILE))
    if not IN_PLACE.exists() or IN_PLACE.stat().st_mtime < changed:
        build(IN_PLACE)


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else IN_PLACE, *sys.argv[2:])

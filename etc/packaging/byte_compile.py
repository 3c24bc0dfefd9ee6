"""Byte-compile the package's library, since the service's sandbox makes /usr read-only."""

import compileall
import os


def main() -> int:
    os.umask(0o022)
    return 0 if compileall.compile_dir(os.path.dirname(__file__), quiet=1) else 1

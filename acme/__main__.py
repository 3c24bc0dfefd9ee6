"""`python -m ib_acme`."""

import contextlib
import sys

from .cli import main

if __name__ == "__main__":
    # The daemon tells acme's probes from other programs' requests by the process name.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("acme")
    sys.exit(main())

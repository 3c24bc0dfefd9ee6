"""Measure our daemon and the C one alternately in the lab, and print the tables."""

import argparse
import compileall
import importlib.util
import os
import platform
import re
import sys
import time
from pathlib import Path

from tests.lab_driver import PROJECT

from .daemons import WrongAnswer
from .figures import Curve, tables
from .rows import ROWS
from .stage import FULL, QUICK, open_stage


def summary(row):
    return row.__doc__.partition("\n")[0]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:10} {summary(row)}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", action="append", choices=ROWS, metavar="ROW", help="may be given several times")
    add("--quick", action="store_true", help="one short round at small sizes, with no verdicts")
    add("--figures", type=Path, metavar="FILE", help="save the tables without targets or verdicts")
    add("--plot", type=Path, metavar="FILE", help="draw the row `clients` as an SVG or a PNG")
    arguments = parser.parse_args()
    if arguments.plot and "clients" not in (arguments.only or ROWS):
        parser.error("--plot needs the row `clients`")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install -e '.[bench]'")
    return arguments


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()},"
        f" Linux {platform.release()}, Python {platform.python_version()},"
        f" load {os.getloadavg()[0]:.1f} at the start"
    )


def main():
    arguments = parse_arguments()
    for package in "libacm", "ibacm", "acme":
        compileall.compile_dir(PROJECT / package, quiet=1)  # as an installation would be
    machine = describe_machine()
    print(machine, flush=True)
    results, has_failed = [], False
    with open_stage(QUICK if arguments.quick else FULL) as stage:
        for name in arguments.only or ROWS:
            began = time.monotonic()
            try:
                results += ROWS[name](stage)
            except WrongAnswer as error:
                print(f"{name} FAILED: {error}", file=sys.stderr)
                has_failed = True
            print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"\n{tables(results, judged=not arguments.quick)}")
    if arguments.figures:
        arguments.figures.write_text(f"{machine}\n\n{tables(results, judged=False)}\n")
    if arguments.plot:
        from .plot import draw

        draw([each for each in results if isinstance(each, Curve)], arguments.plot)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

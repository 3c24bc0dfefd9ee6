"""The entry point: hand the command line to a subcommand's module, or to the classic flags."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import signal
import sys
from typing import NamedTuple

from .terminal import complain


class Subcommand(NamedTuple):
    module: str  # imported only when the subcommand runs
    summary: str  # its line in `acme --help`


SUBCOMMANDS = {
    "status": Subcommand("commands.status", "show what the daemon serves, and how well"),
    "usage": Subcommand("commands.usage", "show who asks for paths, and what that saves"),
    "doctor": Subcommand("doctor.main", "find what is wrong with a node, a path or a fleet"),
    "report": Subcommand("report.main", "print one text to attach to a bug report"),
    "cache": Subcommand("commands.cache", "show, empty or fill the cache"),
    "hosts": Subcommand("commands.hosts", "print a hosts file for the whole subnet"),
    "check": Subcommand("commands.check", "check the configuration files"),
    "reload": Subcommand("commands.reload", "have the daemon read its files again"),
    "restart": Subcommand("commands.restart", "run the installed daemon, and keep the clients"),
    "metrics": Subcommand("commands.metrics", "print the metrics in Prometheus's text format"),
    "monitor": Subcommand("commands.monitor", "show the kernel's RDMA device events"),
    "resource": Subcommand("commands.resource", "show the kernel's RDMA resources"),
}

_TAKES_VALUE = re.compile(r"-[vcV]*[fsdSCDPeAO]|--timeout|--watch|--name|--adapter")


def find_subcommand(argv: list[str]) -> int | None:
    """The subcommand's index, if there is one. In `-d monitor`, `monitor` is a host."""
    for index, argument in enumerate(argv):
        if argument not in SUBCOMMANDS:
            continue
        is_value = index > 0 and _TAKES_VALUE.fullmatch(argv[index - 1])
        # The classic flags take no operands, so `-d resource show` can only be a subcommand.
        following = argv[index + 1] if index + 1 < len(argv) else "-"
        if not is_value or not (following.startswith("-") or following in SUBCOMMANDS):
            return index
    return None


def _dispatch(argv: list[str]) -> int:
    index = find_subcommand(argv)
    module = "classic_main" if index is None else SUBCOMMANDS[argv.pop(index)].module
    status: int = importlib.import_module(f".{module}", __package__).main(argv)
    return status


def _is_or_holds(error: BaseException, kind: type[BaseException]) -> bool:
    """trio raises groups, a type that Python 3.9 does not have built in."""
    members = getattr(error, "exceptions", ())
    return isinstance(error, kind) or any(_is_or_holds(member, kind) for member in members)


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        # The daemon tells acme's probes from other programs' requests by the process name,
        # which is Python's after `python -m`, or if the launcher had to look for a newer one.
        with contextlib.suppress(OSError), open("/proc/self/comm", "w") as comm:
            comm.write("acme")
    for name in "stdout", "stderr":
        # Closed, as by `2>&-`. Left as None, print() would put the errors among the output.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale lacks
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except BaseException as error:
        if _is_or_holds(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        reader_left = _is_or_holds(error, BrokenPipeError)
        if not (reader_left or isinstance(error, OSError)):
            raise
        # Python flushes once more at exit, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if reader_left:
            return 128 + signal.SIGPIPE
        with contextlib.suppress(OSError):  # a full disk, most likely
            complain(error)
        return 1

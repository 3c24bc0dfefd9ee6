"""`acme reload`: have the daemon read its files again."""

from __future__ import annotations

import argparse
import sys

from ibacm.admin.protocol import Command
from libacm.addresses import printable

from .. import subcommands
from ..control import Control
from ..terminal import Parser, paint, print_json

_TIMEOUT = 80.0  # a route file may be huge, and systemd allows 90 s

_HELP = subcommands.described(
    "Have the daemon read its options, address and preload files again. It keeps its clients and"
    " every entry that is still valid, and names the options that need a restart.",
    [
        "0  reloaded, perhaps with warnings",
        "1  a file cannot be read, so nothing has changed",
        subcommands.NO_DAEMON,
        subcommands.NOT_PERMITTED,
    ],
    ["acme check && acme reload"],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme reload", **_HELP))
    return subcommands.run(subcommands.parse(parser, argv, _TIMEOUT), _reload)


def _reload(control: Control, arguments: argparse.Namespace) -> int:
    result = control.ask(Command.RELOAD)
    if arguments.json:
        print_json({"ok": True, **result})
        return 0
    for problem in result["problems"]:
        print(paint("warning:", "yellow"), printable(problem))
    none = "a simulated host has no files" if control.is_simulated else "there are no files"
    print(paint("reloaded", "green"), printable(", ".join(result["files"]) or f"({none})"))
    if result["changed"]:
        print("now in force:", printable(", ".join(result["changed"])))
    if result["needs_restart"]:
        print(paint("needs a restart:", "yellow"), printable(", ".join(result["needs_restart"])))
        print("`acme restart` keeps running jobs connected", file=sys.stderr)
    return 0

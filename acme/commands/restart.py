"""`acme restart`: have the daemon become the installed program, and keep its clients and cache."""

from __future__ import annotations

import argparse
import os
import time

import attrs

from ibacm.admin.protocol import Command
from ibacm.admin.schema import Hello
from libacm.addresses import printable

from .. import subcommands
from ..control import Control, Failure, NoDaemon, Stuck
from ..terminal import Parser, paint, print_json

_TIMEOUT = 80.0  # the daemon allows the new program 60 s to prove that it starts
# While there is no control socket, a try waits on the clients' one, which may be full.
_TRY_SECONDS = 2.0

_HELP = subcommands.described(
    "Have the daemon run the program that is now installed, with every option as the files now"
    " have it. Clients stay connected, and the cache and counters are kept. The daemon first checks"
    " that the new program starts and can read its files.",
    [
        "0  the new program is serving",
        "1  it would not start, so the old one goes on",
        subcommands.NO_DAEMON,
        subcommands.NOT_PERMITTED,
    ],
    ["acme restart"],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme restart", **_HELP))
    return subcommands.run(subcommands.parse(parser, argv, _TIMEOUT), _restart)


def _restart(control: Control, arguments: argparse.Namespace) -> int:
    old = control.hello()
    if old.restarts is None:
        raise Failure(
            f"the running daemon, {printable(old.version)}, cannot hand over its clients;"
            " drain the node, and then stop and start it"
        )
    problems = control.ask(Command.RESTART)["problems"]
    new = _wait_for_successor(control, old)
    if new.restarts == old.restarts:
        raise Failure("the new program could not be run, so the old one goes on; see the log")
    if arguments.json:
        facts = {key: getattr(new, key) for key in ("version", "pid", "start_time", "restarts")}
        print_json({"ok": True, **facts, "old_version": old.version, "problems": problems})
        return 0
    for problem in problems:
        print(paint("warning:", "yellow"), printable(problem))
    was = "" if new.version == old.version else f" (was {old.version})"
    print(paint("restarted", "green"), printable(f"ibacm {new.version}{was}, PID {new.pid}"))
    return 0


def _wait_for_successor(control: Control, old: Hello) -> Hello:
    deadline = time.monotonic() + control.timeout
    while time.monotonic() < deadline:
        try:
            hello = attrs.evolve(control, timeout=_TRY_SECONDS).hello()
            if hello.start_time != old.start_time:
                return hello
        except Stuck:
            pass
        except NoDaemon as absence:
            # A restart keeps the PID, so while that process lives it is still starting.
            if not os.path.exists(f"/proc/{old.pid}/exe"):
                raise Failure(f"the daemon did not come back; see its log ({absence})") from None
        time.sleep(0.02)
    raise Failure(f"the new program has not answered in {control.timeout:g} s; see its log")

"""`acme cache`: list, flush and warm."""

from __future__ import annotations

import argparse
import collections

from ibacm.serve.control_protocol import MAX_ADDRESSES, Command

from . import words
from .control import Control
from .destinations import addresses_for, read_node_sets
from .listing import list_entries
from .terminal import print_json
from .warm import warm
from .words import NO_DAEMON, counted, described

_CACHE = described(
    "Show, empty or fill the daemon's cache.",
    f"0 for success, 1 for failure, {NO_DAEMON}, 4 if not permitted.",
    "  acme cache list 'gpu*'\n  acme cache flush node7\n  acme cache warm 'node[001-128]'",
)
_LIST = described(
    """\
Show each destination's state, path, age, hits and origin.

  READY           answered from the cache
  SUSPECT         the port has had an event, so the path is checked on its next use
  EXPIRED         too old, so it is looked up again on its next use
  FAILED          the lookup failed a moment ago, and requests get the same error
  QUERY_ADDR      peers are being asked who has the address
  ADDR_RESOLVED   the GID is known, but no path has been needed yet
  QUERY_ROUTE     the SA is being asked for the path""",
    f"0 if the daemon answers, even if nothing matches; {NO_DAEMON}.",
    "  acme cache list\n  acme cache list '192.0.2.*'\n  acme cache list 'node[01-16]' --json",
)
_FLUSH = described(
    "Forget these destinations, or all but the node's own addresses. A name also stands for its\n"
    "IP address, and a LID or a GID for every entry that leads there.",
    f"0 even if nothing was cached; {NO_DAEMON}; 4 unless you are root or the\n  daemon's user.",
    "  acme cache flush\n  acme cache flush 'node[7-9]' 192.0.2.4 0x1c",
)
_WARM = described(
    "Resolve these hosts ahead of a job, as the job will: by IP address where a name has one,\n"
    "else by name. At most 256 are under way at once, and the daemon paces those on the fabric.",
    f"0 if all were resolved, 1 if any was not, {NO_DAEMON}.",
    "  acme cache warm 'node[001-128]'\n"
    '  acme cache warm "$SLURM_JOB_NODELIST"\n'
    '  acme cache warm "@$PBS_NODEFILE"',
)


def main(argv: list[str]) -> int:
    parser = words.add_options(argparse.ArgumentParser("acme cache", **_CACHE))
    actions = parser.add_subparsers(required=True, dest="action")

    action = words.add_options(actions.add_parser("list", help="show the entries", **_LIST))
    action.add_argument("glob", metavar="GLOB", nargs="?", help="a shell pattern, or a node set")
    action.set_defaults(command=list_entries)

    action = words.add_options(actions.add_parser("flush", help="forget entries", **_FLUSH))
    action.add_argument(
        "destinations", metavar="DEST", nargs="*", help="a name, node set, IP address, LID or GID"
    )
    action.set_defaults(command=_flush)

    action = words.add_options(actions.add_parser("warm", help="resolve ahead of a job", **_WARM))
    action.add_argument(
        "hosts", metavar="NODESET", nargs="+", help="hosts; or @FILE, or @- for standard input"
    )
    words.add_source_option(action)
    action.set_defaults(command=warm)

    arguments = words.parse(parser, argv)
    return words.run(arguments, arguments.command)


def _flush(control: Control, arguments: argparse.Namespace) -> int:
    addresses = addresses_for(read_node_sets(arguments.destinations), control)
    totals: collections.Counter[str] = collections.Counter()
    for start in range(0, len(addresses) or 1, MAX_ADDRESSES):
        totals.update(control.ask(Command.FLUSH, addresses[start : start + MAX_ADDRESSES]))
    if arguments.json:
        print_json({"ok": True, **totals})
    else:
        print("flushed", counted(totals["flushed"], "entry", "entries"))
        if totals["preloaded"]:
            print(f"`acme reload` brings back the {totals['preloaded']:,} that came from files")
    return 0

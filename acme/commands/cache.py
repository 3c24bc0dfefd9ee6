"""`acme cache`: list, flush, recheck, fetch and warm."""

from __future__ import annotations

import argparse
import collections
import math

from ibacm.admin.protocol import MAX_ADDRESSES, Command
from ibacm.admin.schema import TABLE, EndpointStatus, FetchedTable, to_json

from .. import subcommands
from ..control import Control, Failure, read_reply
from ..hosts.destinations import addresses_for, name_template, read_node_sets
from ..subcommands import NO_DAEMON, NOT_PERMITTED, counted, described, duration
from ..terminal import Parser, complain, print_json
from .listing import addresses_matching, list_entries

_FETCH_TIMEOUT = 120.0  # a table may take 16 s, and a port fetches its tables in turn

_CACHE = described(
    "Show, empty, recheck or fill the daemon's cache.",
    ["0  success", "1  failure", NO_DAEMON, NOT_PERMITTED],
    ["acme cache list 'gpu*'", "acme cache flush node7", "acme cache warm 'node[001-128]'"],
)
_LIST = described(
    "Show each destination's state, path, age, hits and origin; then, on standard error, whether"
    " each table and preload file is in.",
    ["0  the daemon answers, even if nothing matches", NO_DAEMON],
    ["acme cache list", "acme cache list '192.0.2.*'", "acme cache list 'node[01-16]' --json"],
    """\
READY           answered from the cache
SUSPECT         in doubt, as after a port event; checked on its next use
EXPIRED         too old; looked up again on its next use
FAILED          the lookup has just failed; requests get the same error
QUERY_ADDR      peers are being asked who has the address
ADDR_RESOLVED   the GID is known, but no path has been needed yet
QUERY_ROUTE     the SA is being asked for the path""",
)
_FLUSH = described(
    "Forget these destinations, or all but the node's own addresses. A name also stands for its"
    " IP address, and a LID or a GID for every entry that leads there.",
    ["0  done, even if nothing was cached", NO_DAEMON, NOT_PERMITTED],
    ["acme cache flush", "acme cache flush 'node[7-9]' 192.0.2.4 0x1c"],
)
_RECHECK = described(
    "Have every cached route checked with the SA on its next use, as after a change of the SM's"
    " QoS policy or routing. Addresses are kept. It sends no query, and with `route_prefetch` the"
    " next table is spread as usual, so it is safe to run on all nodes at once.",
    ["0  done", NO_DAEMON, NOT_PERMITTED],
    ["acme cache recheck", "clush -a acme cache recheck"],
)
_FETCH = described(
    "Fetch each port's table of routes now, whatever `route_prefetch` says, and wait for it. Do not"
    " run it on thousands of nodes at once, which would stall the SM: `route_prefetch yes` spreads"
    " the fetches.",
    [
        "0  every table is in",
        "1  a fetch failed, and its cache is as it was",
        NO_DAEMON,
        NOT_PERMITTED,
    ],
    ["acme cache fetch"],
)
_WARM = described(
    "Resolve these hosts ahead of a job, as the job will: by IP address where a name has one,"
    " else by name. At most 256 of each --name are under way at once, and the daemon paces"
    " those on the fabric.",
    ["0  all were resolved", "1  some were not", NO_DAEMON],
    [
        "acme cache warm 'node[001-128]'",
        "acme cache warm --name '{}-ib' \"$SLURM_JOB_NODELIST\"",
        "acme cache warm --name '{}-1' --name '{}-2' 'node[001-128]'    # two rails",
        'acme cache warm "@$PBS_NODEFILE"',
    ],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme cache", **_CACHE))
    actions = parser.add_subparsers(required=True, dest="action")

    action = subcommands.add_options(actions.add_parser("list", help="show the entries", **_LIST))
    add = action.add_mutually_exclusive_group().add_argument
    add("glob", metavar="GLOB", nargs="?", help="a shell pattern, or a node set")
    add("--sources", action="store_true", help="show only the tables and preload files")
    action.set_defaults(command=list_entries)

    action = subcommands.add_options(actions.add_parser("flush", help="forget entries", **_FLUSH))
    action.add_argument(
        "destinations",
        metavar="DEST",
        nargs="*",
        help="a name, node set, IP address, LID or GID, or a pattern with * or ?",
    )
    action.set_defaults(command=_flush)

    action = subcommands.add_options(
        actions.add_parser("recheck", help="check each route on its next use", **_RECHECK)
    )
    action.set_defaults(command=_recheck)

    action = subcommands.add_options(
        actions.add_parser("fetch", help="fetch all routes in one query", **_FETCH)
    )
    action.set_defaults(command=_fetch)

    action = subcommands.add_options(
        actions.add_parser("warm", help="resolve ahead of a job", **_WARM)
    )
    action.add_argument(
        "hosts", metavar="NODESET", nargs="+", help="hosts; or @FILE, or @- for standard input"
    )
    action.add_argument(
        "--name",
        metavar="TEMPLATE",
        type=name_template,
        action="append",
        help="resolve this name, in which {} is the host: '{}-ib' if that is its IPoIB name;"
        " repeat it for each rail",
    )
    action.add_argument(
        "-f", dest="format", choices="inlg", help="send hosts as IP addresses, names, LIDs or GIDs"
    )
    subcommands.add_source_option(action)
    action.set_defaults(command=_warm)

    arguments = subcommands.parse(parser, argv)
    if arguments.action == "fetch":
        arguments = subcommands.parse(parser, argv, _FETCH_TIMEOUT)
    return subcommands.run(arguments, arguments.command)


def _warm(control: Control, arguments: argparse.Namespace) -> int:
    from .warm import warm  # it imports trio, which the other actions need not wait for

    return warm(control, arguments)


def _recheck(control: Control, arguments: argparse.Namespace) -> int:
    endpoints = read_reply(list[EndpointStatus], control.ask(Command.RECHECK).get("endpoints"))
    rows = []
    for endpoint in endpoints:
        waits = (each.next_fetch_seconds for each in endpoint.sources if each.kind == TABLE)
        wait = next(waits, None)
        identity = {"device": endpoint.device, "port": endpoint.port, "pkey": endpoint.pkey}
        rows.append({**identity, "next_fetch_seconds": wait})
        if not arguments.json:
            table = "" if wait is None else f"; next table in {duration(math.ceil(wait))}"
            print(f"{endpoint.name}: each route will be checked on its next use{table}")
    if arguments.json:
        print_json({"ok": True, "endpoints": rows})
    elif not rows:
        print("there is no endpoint, so nothing is cached")
    return 0


def _fetch(control: Control, arguments: argparse.Namespace) -> int:
    tables = read_reply(list[FetchedTable], control.ask(Command.FETCH).get("tables"))
    if not tables:
        raise Failure(
            "no active port has an endpoint in its default partition; see `acme status`, and for"
            " the other partitions set `route_prefetch all`"
        )
    is_ok = not any(table.error for table in tables)
    if arguments.json:
        print_json({"ok": is_ok, "tables": [to_json(table) for table in tables]})
    else:
        for table in tables:
            if table.error:
                complain(f"{table.name}: no table was fetched: {table.error}")
            else:
                print(f"{table.name}: fetched {counted(table.rows, 'route')}")
    return 0 if is_ok else 1


def _flush(control: Control, arguments: argparse.Namespace) -> int:
    globs = [each for each in arguments.destinations if "*" in each or "?" in each]
    plain = read_node_sets(each for each in arguments.destinations if each not in globs)
    batches = [
        (command, addresses[start : start + MAX_ADDRESSES])
        for command, addresses in [
            (Command.FLUSH, addresses_for(plain, control)),
            (Command.DROP, addresses_matching(globs, control)),
        ]
        for start in range(0, len(addresses), MAX_ADDRESSES)
    ]
    totals = collections.Counter(flushed=0, preloaded=0)
    # A request with no address flushes all, which a pattern that matches nothing must not.
    for command, addresses in batches if arguments.destinations else [(Command.FLUSH, [])]:
        totals.update(control.ask(command, addresses))
    if arguments.json:
        print_json({"ok": True, **totals})
    else:
        print("flushed", counted(totals["flushed"], "entry", "entries"))
        if totals["preloaded"]:
            print(f"`acme reload` brings back the {totals['preloaded']:,} that came from files")
    return 0

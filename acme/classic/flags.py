"""The flags of `ib_acme`, and those that ours adds to them."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Sequence
from typing import Literal, NoReturn

import attrs

from ibacm import __version__
from libacm.steps import DEFAULT_TIMEOUT

from ..cli import SUBCOMMANDS
from ..hosts.nodeset import MAX_NAMES, expand

_SUBCOMMAND_LINES = "\n".join(f"  {name:<13}{each.summary}" for name, each in SUBCOMMANDS.items())

USAGE = f"""\
usage: acme -d DEST [-s SOURCE] [-f FORMAT] [-v] [-c] [-C N]    resolve paths
       acme -e [N]                                              list endpoints
       acme -P [row|col|all|s|N]                                show counters
       acme -P HOSTS [--watch SECONDS | --prometheus]           ... of a fleet, as CSV
       acme [-A [FILE]] [-O [FILE]] [-D FOLDER] [-V]            write default files
       acme SUBCOMMAND [--help]

Resolving:
  -d DEST      names, IP addresses, LIDs or GIDs, such as 'node[01-16],login1'
  -s SOURCE    the local addresses to resolve from
  -f FORMAT    read both as i (IP), n (name), l (LID) or g (GID). Without it a
               number is a LID, and a name that DNS knows is sent as its IP
  -v           have the SA confirm each path
  -c           answer from the cache only
  -C N         ask N times

Endpoints and counters:
  -e [N]       every endpoint, or endpoint N
  -P [WHICH]   the totals in a row or a col, all endpoints, endpoint N, or (s)
               the endpoint that has the address given with -s
  -P HOSTS     a row for each host[:port] of a node set, of @FILE, or of @- for
               standard input. The hosts need TCP on: server_mode open
  --watch SECONDS  keep showing rates and hit ratios
  --prometheus     print the counters in Prometheus's text format

For all of these:
  -S SERVICE   ask these hosts or this socket path, instead of $IBACM_SERVICE
               or the local daemon
  --timeout SECONDS  how long to wait for an answer (30; for -P HOSTS, 5)
  --json       print JSON

Files:
  -A [FILE]    write the address file (ibacm_addr.cfg)
  -O [FILE]    write the options file (ibacm_opts.cfg)
  -D FOLDER    in this folder (/etc/rdma)
  -V           and say what is written

Subcommands:
{_SUBCOMMAND_LINES}

Examples:
  acme -d node2 -v
  acme -P 'node[001-128]' --watch 2

The exit status is 0 only if everything worked. --version prints the version.
"""

PerfMode = Literal["row", "col", "all", "s"]
_PERF_MODES: dict[str, PerfMode] = {"row": "row", "col": "col", "all": "all", "s": "s"}
_FORMATS = {"i": "i", "n": "n", "l": "l", "g": "g", "u": None}


class UsageError(Exception):
    pass


@attrs.frozen(kw_only=True)
class Flags:
    services: Sequence[str | None]  # None is the default one
    timeout: float | None
    json: bool
    verbose: bool

    destinations: list[str] | None
    sources: list[str] | None
    address_format: str | None
    verify: bool
    cached_only: bool
    repetitions: int

    list_endpoints: bool
    endpoint: int  # 0 for none in particular
    perf: PerfMode | None
    fleet: str | None  # a node set, or @FILE
    watch: float | None
    prometheus: bool

    address_file: str | None
    options_file: str | None
    folder: str | None

    @property
    def call_timeout(self) -> float:
        """The time-out of everything but the fleet forms."""
        return self.timeout or DEFAULT_TIMEOUT

    @property
    def asks_fleet(self) -> bool:
        return self.fleet is not None or self.watch is not None or self.prometheus

    @property
    def asks_daemon(self) -> bool:
        return bool(self.destinations or self.perf or self.list_endpoints)

    @property
    def writes_files(self) -> bool:
        return self.address_file is not None or self.options_file is not None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def print_help(self, file: object = None) -> None:
        sys.stdout.write(USAGE)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", text) is not None


def _number(text: str) -> int:
    if not is_number(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def _node_set(text: str) -> list[str]:
    try:
        return expand(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _services(text: str) -> list[str]:
    """A path is one service whatever spaces it has, unless it is written as a list."""
    return [text] if "/" in text and not re.search(r"[,\[]", text) else _node_set(text)


def _address_format(text: str) -> str | None:
    """Only the first letter counts, so that `-f name` works."""
    if text[:1] not in _FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of i, n, l and g")
    return _FORMATS[text[:1]]


def _parser() -> _Parser:
    parser = _Parser(prog="acme", allow_abbrev=False)
    add = parser.add_argument
    add("--version", action="version", version=f"acme {__version__}")
    add("-S", dest="services", type=_services, default=[None])
    add("--timeout", type=positive_seconds)
    add("--json", action="store_true")
    add("-V", dest="verbose", action="store_true")
    add("-d", dest="destinations", type=_node_set)
    add("-s", dest="sources", type=_node_set)
    add("-f", dest="address_format", type=_address_format)
    add("-v", dest="verify", action="store_true")
    add("-c", dest="cached_only", action="store_true")
    add("-C", dest="repetitions", type=_number, default=1)
    add("-e", dest="endpoint", type=_number, nargs="?", const=0)
    add("-P", dest="perf", nargs="?", const="row")
    add("--watch", type=positive_seconds)
    add("--prometheus", action="store_true")
    add("-A", dest="address_file", nargs="?", const="ibacm_addr.cfg")
    add("-O", dest="options_file", nargs="?", const="ibacm_opts.cfg")
    add("-D", dest="folder")
    return parser


def parse_flags(argv: list[str]) -> Flags:
    """Raises UsageError, and SystemExit after `--help` or `--version`."""
    given = vars(_parser().parse_args(argv))
    word, endpoint = given.pop("perf"), given.pop("endpoint")
    list_endpoints = endpoint is not None
    perf: PerfMode | None = None
    fleet = None
    if word is not None and is_number(word):
        if endpoint and endpoint != int(word):
            raise UsageError("-e and -P share one endpoint number")
        perf, endpoint = "row", int(word)
    elif word is not None:
        perf = _PERF_MODES.get(word.lower())
        fleet = None if perf else word
    given["repetitions"] = given["repetitions"] or 1
    flags = Flags(
        **given, list_endpoints=list_endpoints, endpoint=endpoint or 0, perf=perf, fleet=fleet
    )
    _check_together(flags)
    return flags


def _check_together(flags: Flags) -> None:
    others = flags.destinations or flags.list_endpoints or flags.endpoint or flags.writes_files
    if flags.asks_fleet and (others or not (flags.fleet is not None or flags.perf == "row")):
        raise UsageError("-P HOSTS, --watch and --prometheus go with -P and no other task")
    if flags.fleet is not None and any(flags.services):
        raise UsageError("give the hosts to -P or to -S, not to both")
    if flags.prometheus and (flags.watch or flags.json):
        raise UsageError("--prometheus goes with neither --watch nor --json")
    if flags.json and flags.writes_files:
        raise UsageError("-A and -O have no JSON form")
    if flags.sources and not (flags.destinations or flags.perf == "s"):
        raise UsageError("-s needs -d or -P s")
    if flags.perf == "s" and len(flags.sources or ()) != 1:
        raise UsageError("-P s needs one address, given with -s")
    lookups = math.prod(
        len(each or [0]) for each in (flags.services, flags.sources, flags.destinations)
    )
    if lookups > MAX_NAMES:
        raise UsageError(f"-S, -s and -d make {lookups:,} lookups, more than {MAX_NAMES:,}")
    if not (flags.asks_fleet or flags.asks_daemon or flags.writes_files):
        raise UsageError("nothing to do")

"""Options, error handling and formatting for the subcommands that talk to a daemon."""

from __future__ import annotations

import argparse
import math
import textwrap
from collections.abc import Callable
from typing import Any

from ibacm.admin.schema import Source

from .classic.flags import positive_seconds
from .control import Control, Failure
from .terminal import complain, print_json

DEFAULT_TIMEOUT = 30.0
NO_DAEMON = "3  no Python ibacm answers"
NOT_PERMITTED = "4  you are neither root nor the daemon's user"


def described(
    description: str, statuses: list[str], examples: list[str], table: str = ""
) -> dict[str, Any]:
    """The arguments for a parser."""
    return {
        "description": f"{textwrap.fill(description, 78)}\n\n{textwrap.indent(table, '  ')}",
        "epilog": "\n  ".join(["exit status:", *statuses])
        + "\n  ".join(["\n\nexamples:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """No defaults here: a nested parser's would overwrite the options given before it."""
    add, unset = parser.add_argument, argparse.SUPPRESS
    add(
        "-S",
        dest="service",
        metavar="SERVICE",
        default=unset,
        help="a client socket's path or a simulated host (default: $IBACM_SERVICE, or this node)",
    )
    add("-j", "--json", action="store_true", default=unset, help="print JSON")
    add(
        "--timeout",
        metavar="SECONDS",
        type=positive_seconds,
        default=unset,
        help="how long to wait for each answer",
    )
    return parser


def add_source_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-s", dest="source", metavar="SRC", help="start from this local address")


def parse(
    parser: argparse.ArgumentParser, argv: list[str], timeout: float = DEFAULT_TIMEOUT
) -> argparse.Namespace:
    return parser.parse_args(argv, argparse.Namespace(service=None, json=False, timeout=timeout))


def run(
    arguments: argparse.Namespace, command: Callable[[Control, argparse.Namespace], int]
) -> int:
    return reporting_failure(
        arguments, lambda: command(Control.find(arguments.service, arguments.timeout), arguments)
    )


def reporting_failure(arguments: argparse.Namespace, call: Callable[[], int]) -> int:
    try:
        return call()
    except Failure as failure:
        complain(failure)
        if arguments.json:
            print_json({"ok": False, "error": str(failure)})
        return int(failure.status)


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    """In its two largest units."""
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def describe_source(source: Source) -> str:
    """Whether a table or a preload file is in, how large, how old and trusted."""
    if source.loaded:
        doubt = "served as stale after a sample" if source.sampled else "not trusted until checked"
        doubt = "expired" if source.expired else doubt
        trust = "trusted" if source.trusted else doubt
        text = f"{counted(source.rows, 'row')}, {duration(source.age_seconds or 0)} old, {trust}"
    else:
        text = "not in"
    if source.next_fetch_seconds is not None:
        wait = source.next_fetch_seconds
        text += f", to be fetched in {duration(math.ceil(wait))}" if wait else ", being fetched"
    return f"{text}; the last fetch failed: {source.problem}" if source.problem else text

"""`acme check`: find the mistakes in the configuration files, with no daemon."""

from __future__ import annotations

import argparse

import attrs

from ibacm.config.load import load_config
from ibacm.config.options import ADDRESS_FILE, OPTIONS_FILE
from ibacm.config.routes import check_routes
from libacm.addresses import printable

from ..terminal import Parser, paint, print_json

_EPILOG = """\
Each problem is printed as FILE:LINE: PROBLEM, where line 0 means the whole file.
The exit status is 0 if there is none, 1 if there is any, and 2 for a bad command line.

example:
  acme check -O new_opts.cfg && cp new_opts.cfg /etc/rdma/ibacm_opts.cfg && acme reload
"""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="acme check",
        description="Check the options and address files, and the preload files that they name.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-O", dest="options", metavar="opts_file", help=f"default: {OPTIONS_FILE}")
    parser.add_argument(
        "-A", dest="addresses", metavar="addr_file", help=f"default: {ADDRESS_FILE}"
    )
    parser.add_argument("-j", "--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)

    config = load_config(
        OPTIONS_FILE if arguments.options is None else arguments.options,
        ADDRESS_FILE if arguments.addresses is None else arguments.addresses,
        required=[path for path in (arguments.options, arguments.addresses) if path is not None],
    )
    files, problems = list(config.files), list(config.problems)
    if config.options.route_preload != "none":
        files.append(config.options.route_data_file)
        problems += check_routes(config.options.route_data_file)

    if arguments.json:
        found = [attrs.asdict(problem) for problem in problems]
        print_json({"ok": not problems, "files": files, "problems": found})
    elif problems:
        print(*problems, sep="\n")
    else:
        checked = f"in {', '.join(files)}" if files else "and no files: the defaults apply"
        print(paint("no problems", "green"), printable(checked))
    return 1 if problems else 0

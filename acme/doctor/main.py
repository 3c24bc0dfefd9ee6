"""`acme doctor`: walk the chain from pyverbs to a path, and stop at the first broken link."""

from __future__ import annotations

import argparse
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from libacm.addresses import printable

from .. import subcommands
from ..control import Control
from ..destinations import address_of, as_jobs_ask, source_of
from ..operands import Operand
from ..terminal import Parser, Style, is_terminal, paint, print_json
from . import daemon as daemon_checks
from . import node as node_checks
from . import path as path_checks
from .diagnosis import Broken, Finding, Patient

_Chain = dict[str, Callable[[Patient], Finding]]

_NODE: _Chain = {
    "pyverbs": node_checks.check_pyverbs,
    "device": node_checks.check_device,
    "port": node_checks.check_port,
    "SM": node_checks.check_sm,
    "privileges": node_checks.check_privileges,
    "locked memory": node_checks.check_locked_memory,
    "daemon": daemon_checks.check_daemon,
    "port file": daemon_checks.check_port_file,
    "source": daemon_checks.check_source,
    "group": daemon_checks.check_group,
}
_DESTINATION: _Chain = {
    "address": path_checks.check_address,
    "route": path_checks.check_route,
    "cached path": path_checks.check_cached_path,
}
_STYLES: dict[str, Style] = {"ok": "green", "note": "yellow", "skipped": "dim", "broken": "red"}
_MARGIN = 24

_HELP = subcommands.described(
    "Test each link that resolving depends on, stop at the first that is broken, and say how to"
    f" mend it. Any user may run it. The links are {', '.join(_NODE)}; and for DEST,"
    f" {', '.join(_DESTINATION)}.",
    ["0  all is well", "1  a link is broken"],
    ["acme doctor", "acme doctor node7", "acme doctor -f n node7    # by name, not by its IP"],
)


class _Result(NamedTuple):
    link: str
    verdict: str
    detail: str
    mend: str | None = None


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme doctor", **_HELP))
    parser.add_argument(
        "destination", metavar="DEST", nargs="?", help="a name, IP address, LID or GID"
    )
    parser.add_argument(
        "-f", dest="format", choices="inlg", help="take DEST as an IP address, name, LID or GID"
    )
    subcommands.add_source_option(parser)
    return subcommands.run(subcommands.parse(parser, argv), _examine)


def _examine(control: Control, arguments: argparse.Namespace) -> int:
    destination = None
    if (text := arguments.destination) is not None:
        as_typed = arguments.format and Operand(arguments.format, text)
        destination = address_of(as_typed or as_jobs_ask([text], control)[0])
    patient = Patient(control, destination, source_of(arguments.source, control))
    if control.is_simulated and patient.absence:
        raise patient.absence
    results = []
    with patient.client:
        for result in _walk(patient, {**_NODE, **_DESTINATION} if destination else _NODE):
            results.append(result)
            if not arguments.json:
                _show(result)
    is_well = results[-1].mend is None
    if arguments.json:
        broken = None if is_well else results[-1].link
        print_json({"ok": is_well, "broken": broken, "links": [each._asdict() for each in results]})
    elif is_well:
        print(f"\n{paint('All is well.', 'green')}")
    return 0 if is_well else 1


def _walk(patient: Patient, chain: _Chain) -> Iterator[_Result]:
    for link, check in chain.items():
        try:
            finding = check(patient)
        except Broken as broken:
            yield _Result(link, "broken", str(broken), broken.mend)
            return
        yield _Result(link, finding.verdict, finding.text)


def _show(result: _Result) -> None:
    word = "BROKEN" if result.mend else result.verdict
    verdict = paint(word, _STYLES[result.verdict]) + " " * (9 - len(word))
    print(f"{verdict}{result.link:<{_MARGIN - 9}}{_wrap(result.detail, _MARGIN)}", flush=True)
    if result.mend:
        print(f"\n{paint('To mend it:', 'bold')} {_wrap(result.mend, 12)}")


def _wrap(text: str, margin: int) -> str:
    """In a pipe each finding stays on one line."""
    width = shutil.get_terminal_size().columns - margin
    if not is_terminal(sys.stdout) or width < 20:
        return printable(text)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * margin).join(lines)

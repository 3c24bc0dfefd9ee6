"""`acme doctor`: check what resolving depends on, on this node or on a fleet."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Awaitable, Callable

import trio

from libacm.addresses import Address
from libacm.services import LOCAL_SOCKETS

from .. import subcommands
from ..control import Control
from ..fleet.selection import is_fleet, is_simulated, run_on_fleet
from ..hosts.destinations import address_of, as_jobs_ask, read_node_sets, source_of
from ..hosts.operands import Operand
from ..terminal import Parser, paint, print_json
from . import daemon, endpoints, node, path
from .findings import Finding, run_checks
from .fleet import examine_fleet, timeouts_within
from .local import LocalNode
from .pairs import Request
from .peer import Explainer
from .summary import STYLES, as_json, lines_of, summarize, wrap

_Checks = dict[str, Callable[[LocalNode], "Finding | Awaitable[Finding | None] | None"]]


async def _check_audits(local: LocalNode) -> Finding | None:
    if local.destinations:  # checking the paths may have shown the daemon a mismatch
        await trio.to_thread.run_sync(local.read_status)
    return endpoints.note_mismatch(local.running)


_CHECKS: _Checks = {
    "pyverbs": node.check_pyverbs,
    "device": node.check_device,
    "port": node.check_port,
    "SM": node.check_sm,
    "privileges": node.check_privileges,
    "locked memory": node.check_locked_memory,
    "daemon": daemon.check_daemon,
    "mode": lambda local: endpoints.note_declining(local.running),
    "clients": daemon.check_clients,
    "port file": daemon.check_port_file,
    "source": daemon.check_source,
    "partition": lambda local: endpoints.check_partition(local.running),
    "group": daemon.check_group,
    "conflicts": lambda local: endpoints.check_conflicts(local.running),
    "preload": lambda local: endpoints.check_preload(local.running),
}
# Nothing else depends on these, so their faults must not hide a path's.
_LAST_CHECKS: _Checks = {"audit": _check_audits, "version": daemon.check_version}
_VERDICT_WIDTH, _MARGIN = 9, 24

_HELP = subcommands.described(
    "Check what resolving depends on, stop at the first fault, and say how to fix it. Any user may"
    f" run it. The checks are {', '.join(_CHECKS | _LAST_CHECKS)}; and for DEST,"
    f" {', '.join(path.CHECKS)}."
    " With -S NODESET it asks all those nodes over their TCP ports, within one time-out, and checks"
    " paths among them or to DEST.",
    ["0  all is well", "1  something is broken"],
    [
        "acme doctor",
        "acme doctor node7-ib",
        "acme doctor -f n 'node[1-8]'    # by name, not by IP address",
        "acme doctor -S 'node[1-128]'    # from the head node",
    ],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme doctor", **_HELP))
    parser.add_argument(
        "destination", metavar="DEST", nargs="?", help="a name, IP address, LID, GID or node set"
    )
    parser.add_argument(
        "-f", dest="format", choices="inlg", help="take DEST as an IP address, name, LID or GID"
    )
    subcommands.add_source_option(parser)
    arguments = subcommands.parse(parser, argv)
    if is_fleet(arguments.service):
        return run_on_fleet(arguments, _examine_fleet)
    return subcommands.run(arguments, _examine_node)


def _destinations(arguments: argparse.Namespace, control: Control) -> dict[str, Address]:
    if arguments.destination is None:
        return {}
    texts = read_node_sets([arguments.destination])
    if arguments.format:
        return {text: address_of(Operand(arguments.format, text)) for text in texts}
    return dict(zip(texts, map(address_of, as_jobs_ask(texts, control))))


def _examine_fleet(hosts: list[str], arguments: argparse.Namespace) -> int:
    timeouts = timeouts_within(arguments.timeout)
    # Nothing is asked of this daemon. It only says whether this machine's name service applies.
    names = Control.find(hosts[0] if is_simulated(hosts[0]) else LOCAL_SOCKETS[0], timeouts.status)
    wanted = Request(_destinations(arguments, names), source_of(arguments.source, names))
    explainer = Explainer(timeouts, may_dial=not names.is_simulated, tcp_is_on=True)
    rows, pairs = trio.run(examine_fleet, hosts, wanted, explainer)
    is_well = not any(row.is_broken for row in rows)
    if arguments.json:
        print_json({"ok": is_well, "pairs": pairs, "findings": [*map(as_json, rows)]})
    else:
        print(*lines_of(rows), sep="\n")
    return 0 if is_well else 1


def _examine_node(control: Control, arguments: argparse.Namespace) -> int:
    destinations = _destinations(arguments, control)
    local = LocalNode(control, destinations, source_of(arguments.source, control))
    if control.is_simulated and local.absence:
        raise local.absence
    findings, rows = trio.run(_check_node, local, (lambda _: None) if arguments.json else _show)
    faults = [each.check for each in (*findings, *rows) if each.is_broken]
    if arguments.json:
        links = [
            {"link": each.check, "verdict": each.verdict, "detail": each.detail, "mend": each.fix}
            for each in findings
        ]
        report = {"ok": not faults, "broken": faults[0] if faults else None, "links": links}
        print_json(report | ({"findings": [*map(as_json, rows)]} if rows else {}))
        return 1 if faults else 0
    if rows:
        print("", *lines_of(rows), sep="\n")
    if not faults:
        is_in_doubt = any(each.check == "audit" for each in findings)
        verdict = paint("All is well.", "green")
        print(
            "",
            paint("Routes are being checked again.", "yellow") if is_in_doubt else verdict,
            sep="\n",
        )
    return 1 if faults else 0


async def _check_node(
    local: LocalNode, show: Callable[[Finding], None]
) -> tuple[list[Finding], list[Finding]]:
    """The findings that are shown one by one, and the summary if there are several destinations."""

    async def run(checks: _Checks) -> list[Finding]:
        bound = {name: functools.partial(check, local) for name, check in checks.items()}
        return await run_checks(bound, show)

    findings, rows = await run(_CHECKS), []
    paths = {} if findings[-1].is_broken or not local.destinations else await local.paths()
    if len(paths) > 1:
        found = [
            each.under(label, local.name, label)
            for label, of_path in paths.items()
            for each in of_path
            if each.is_broken or each.check == "source"
        ]
        rows = summarize(dict.fromkeys(paths, ""), found)
    elif paths:
        ((label, of_path),) = paths.items()
        for each in of_path:
            findings.append(each.naming(local.name, label))
            show(findings[-1])
    if not findings[-1].is_broken:
        findings += await run(_LAST_CHECKS)
    return findings, rows


def _show(finding: Finding) -> None:
    word = "BROKEN" if finding.is_broken else finding.verdict
    verdict = paint(word, STYLES[finding.verdict]) + " " * (_VERDICT_WIDTH - len(word))
    check = f"{finding.check:<{_MARGIN - _VERDICT_WIDTH}}"
    print(f"{verdict}{check}{wrap(finding.detail, _MARGIN)}", flush=True)
    if finding.fix:
        print(f"\n{paint('To fix it:', 'bold')} {wrap(finding.fix, 11)}")

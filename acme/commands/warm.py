"""`acme cache warm`."""

from __future__ import annotations

import argparse
import collections
import random
import time
from collections.abc import Mapping

import libacm
from ibacm.admin.schema import HOSTS_FILE, TABLE, Status
from libacm import operations
from libacm.addresses import Address, printable
from libacm.blocking import run
from libacm.queries import address_query

from ..control import Control, Failure, NoDaemon
from ..hosts.destinations import address_of, apply_template, as_jobs_ask, read_node_sets, source_of
from ..hosts.nodeset import fold
from ..hosts.operands import Operand, guess
from ..subcommands import counted, describe_source
from ..terminal import complain, paint, print_json, progress

# A million queries, if all ask for all. At 29 us each, that is half a minute of the SA.
LARGE_JOB = 1000

_PAUSES = 1.0, 2.0, 4.0  # before asking again for what was refused as too much

_REASONS: dict[type[Exception], str] = {
    libacm.ResolveTimeout: "no answer from the host, or from the SA",
    libacm.NoPath: "no path",
    libacm.BadSource: "no address here to reach it from",
    libacm.NotConnected: "our port is down",
    libacm.Overloaded: "the daemon or the SA is overloaded",
}


def warm(control: Control, arguments: argparse.Namespace) -> int:
    hosts = read_node_sets(arguments.hosts)
    source = source_of(arguments.source, control)
    control.hello()
    if len(hosts) >= LARGE_JOB:
        _warn_without_routes(control.status(), source, len(hosts))
    began = time.monotonic()
    names = {host: apply_template(arguments.name, host) for host in hosts}
    addresses, failed = {}, {}
    for host, operand in zip(hosts, _operands(list(names.values()), arguments.format, control)):
        try:
            addresses[host] = address_of(operand)
        except Failure:
            failed[host] = "not a valid address"
    errors = _resolve(control, addresses, source)
    for host, error in errors.items():
        failed[host] = _REASONS.get(type(error), str(error.strerror))
    _summarise(hosts, failed, time.monotonic() - began, arguments.json)
    if failed and not arguments.json:
        first = next(iter(failed))
        flag = f"-f {arguments.format} " if arguments.format not in (None, "i") else ""
        print(f"  `acme doctor {flag}{printable(names[first])}` looks into one of them")
        if not (arguments.name or source) and any(
            isinstance(error, libacm.BadSource) and guess(host).format == "n"
            for host, error in errors.items()
        ):
            print("  if these are Ethernet names, give the IPoIB ones, as in --name '{}-ib'")
    return 1 if failed else 0


def _warn_without_routes(status: Status, source: Address | None, hosts: int) -> None:
    sources = [
        each
        for endpoint in status.endpoints
        if source is None or source.is_port_address or str(source) in endpoint.addresses
        for each in endpoint.sources
        if each.kind != HOSTS_FILE
    ]
    tables = [each for each in sources if each.kind == TABLE]
    # After an event, `serve_stale` checks only a few of a table's routes.
    is_sampled = "serve_stale no" not in status.options
    if any(each.trusted for each in sources) or any(
        each.loaded and is_sampled and not each.expired for each in tables
    ):
        return
    advice = "Set `route_prefetch yes` on them, and each asks once, ahead of any job"
    if due := [each for each in tables if each.next_fetch_seconds is not None]:
        advice = f"This node's table: {describe_source(due[0])}"
    complain(
        f"warning: no usable route table is in. If each of these {hosts:,} hosts warms its cache"
        f" so, the SA gets {hosts**2:,} queries at once. {advice}"
    )


def _operands(names: list[str], given_format: str | None, control: Control) -> list[Operand]:
    if given_format in (None, "i"):
        found = as_jobs_ask(names, control)
        return [Operand(given_format or each.format, each.text) for each in found]
    return [Operand(given_format, name) for name in names]


def _resolve(
    control: Control, addresses: Mapping[str, Address], source: Address | None
) -> dict[str, libacm.AcmError]:
    """The errors, by host."""
    errors: dict[str, libacm.AcmError] = {}
    waiting = list(addresses)
    with libacm.Client(control.service, control.timeout) as client:
        for pause in 0, *_PAUSES:
            time.sleep(pause * random.uniform(0.5, 1))  # every node of the job is doing the same
            queries = [address_query(addresses[host], source, 0) for host in waiting]
            try:
                run(client, operations.connect)
            except libacm.ServiceError as error:
                raise NoDaemon(error.strerror) from None
            with progress(len(queries), "warming") as advance:
                outcomes = run(client, operations.resolve_all, queries, advance)
            for host, outcome in zip(waiting, outcomes):
                errors.pop(host, None)
                if isinstance(outcome, libacm.AcmError):
                    errors[host] = outcome
            waiting = [host for host in waiting if isinstance(errors.get(host), libacm.Overloaded)]
            if not waiting:
                break
    return errors


def _summarise(hosts: list[str], failed: dict[str, str], seconds: float, as_json: bool) -> None:
    by_reason = collections.defaultdict(list)
    for host, reason in failed.items():
        by_reason[reason].append(host)
    warmed = len(hosts) - len(failed)
    if as_json:
        print_json(
            {
                "ok": not failed,
                "hosts": len(hosts),
                "warmed": warmed,
                "seconds": round(seconds, 3),
                "failed": fold(failed) if failed else "",
                "reasons": {reason: fold(names) for reason, names in by_reason.items()},
            }
        )
        return
    print(f"warmed {warmed:,} of {counted(len(hosts), 'host')} in {seconds:.1f} s")
    if failed:
        print(paint("failed:", "red"), printable(fold(failed)))
        for reason, names in by_reason.items():
            which = f"{fold(names)}: " if len(by_reason) > 1 else ""
            print(" ", printable(which + reason))

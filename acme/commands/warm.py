"""`acme cache warm`."""

from __future__ import annotations

import argparse
import collections
import functools
import random
import time
from collections.abc import Callable, Mapping, Sequence

import attrs
import trio

import libacm
from ibacm.admin.schema import HOSTS_FILE, TABLE, Status
from libacm.addresses import Address, AddressType, printable
from libacm.queries import Query, address_query

from ..control import Control, Failure, NoDaemon
from ..fleet.polling import ask_each
from ..hosts.destinations import address_of, apply_template, as_jobs_ask, read_node_sets, source_of
from ..hosts.nodeset import fold
from ..hosts.operands import Operand, guess
from ..remote import RemoteDaemon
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


@attrs.define
class _Rail:
    """The hosts under the names that one `--name` gives them. The dictionaries are by host."""

    template: str | None
    queries: dict[str, Query] = attrs.Factory(dict)
    # For names that `queries` asks for on the rail: the same with no source, as most programs ask.
    plain_queries: dict[str, Query] = attrs.Factory(dict)
    errors: dict[str, libacm.AcmError] = attrs.Factory(dict)
    invalid: list[str] = attrs.Factory(list)

    @property
    def failed(self) -> dict[str, str]:
        """The reasons."""
        return dict.fromkeys(self.invalid, "not a valid address") | {
            host: _REASONS.get(type(error), str(error.strerror))
            for host, error in self.errors.items()
        }


def warm(control: Control, arguments: argparse.Namespace) -> int:
    hosts = read_node_sets(arguments.hosts)
    source = source_of(arguments.source, control)
    templates = list(dict.fromkeys(arguments.name or [None]))
    control.hello()
    if len(hosts) >= LARGE_JOB:
        _warn_without_routes(control.status(), source, len(hosts))
    began = time.monotonic()
    try:
        with libacm.connect(control.service, control.timeout) as client:
            own = [text for each in client.endpoints() for text in each.addresses]
    except libacm.ServiceError as error:
        raise NoDaemon(error.strerror) from None
    rails = [_Rail(template) for template in templates]
    for rail in rails:
        names = [apply_template(rail.template, host) for host in hosts]
        rail_source = _own_name(rail.template, own)
        for host, operand in zip(hosts, _operands(names, arguments.format, control)):
            try:
                address = address_of(operand)
            except Failure:
                rail.invalid.append(host)
                continue
            query = address_query(address, source, 0)
            if rail_source and not source and address.type is AddressType.NAME:
                rail.plain_queries[host], query = query, address_query(address, rail_source, 0)
            rail.queries[host] = query
    with progress(sum(len(rail.queries) for rail in rails), "warming") as advance:
        trio.run(ask_each, rails, functools.partial(_resolve, control, advance))
    seconds = time.monotonic() - began
    if arguments.json:
        print_json(_record(hosts, rails, seconds))
    else:
        _summarise(hosts, rails, seconds)
        _advise(rails, arguments)
    return 1 if any(rail.failed for rail in rails) else 0


def _own_name(template: str | None, own: Sequence[str]) -> Address | None:
    """This node's name under the template, such as node1-3 for '{}-3', if its daemon has that.

    A job on that rail starts there. An IP address needs no such help, as it has a route.
    """
    known = {text.lower() for text in own}
    names = (apply_template(template, text) for text in own if guess(text).format == "n")
    return next((Address.name(n) for n in names if template and n.lower() in known), None)


def _warn_without_routes(status: Status, source: Address | None, hosts: int) -> None:
    sources = [
        each
        for endpoint in status.endpoints
        if source is None or source.is_port_address or str(source) in endpoint.addresses
        for each in endpoint.sources
        if each.kind != HOSTS_FILE
    ]
    tables = [each for each in sources if each.kind == TABLE]
    if any(each.trusted or each.sampled or each.awaits_sample for each in sources):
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


async def _resolve(control: Control, advance: Callable[[], object], rail: _Rail) -> None:
    """Each rail has a connection of its own, so that a silent subnet holds up no other."""
    with RemoteDaemon(control.service) as daemon:
        rail.errors = await _errors_of(daemon, rail.queries, control.timeout, advance)
        plain = {host: each for host, each in rail.plain_queries.items() if host not in rail.errors}
        rail.errors |= await _errors_of(daemon, plain, control.timeout, None)


async def _errors_of(
    daemon: RemoteDaemon,
    queries: Mapping[str, Query],
    timeout: float,
    advance: Callable[[], object] | None,
) -> dict[str, libacm.AcmError]:
    errors: dict[str, libacm.AcmError] = {}
    waiting = list(queries)
    for pause in 0, *_PAUSES:
        if not waiting:
            break
        await trio.sleep(pause * random.uniform(0.5, 1))  # every node of the job is doing the same
        outcomes = await daemon.resolve_all([queries[host] for host in waiting], timeout, advance)
        for host, outcome in zip(waiting, outcomes):
            errors.pop(host, None)
            if isinstance(outcome, libacm.AcmError):
                errors[host] = outcome
        waiting = [host for host in waiting if isinstance(errors.get(host), libacm.Overloaded)]
        advance = None
    return errors


def _by_reason(failed: Mapping[str, str]) -> dict[str, str]:
    """A node set for each reason."""
    hosts = collections.defaultdict(list)
    for host, reason in failed.items():
        hosts[reason].append(host)
    return {reason: fold(names) for reason, names in hosts.items()}


def _record(hosts: list[str], rails: Sequence[_Rail], seconds: float) -> dict[str, object]:
    """In the totals, a host has failed if it has on any rail."""

    def outcome(failed: Mapping[str, str]) -> dict[str, object]:
        return {
            "warmed": len(hosts) - len(failed),
            "failed": fold(failed) if failed else "",
            "reasons": _by_reason(failed),
        }

    failed = {host: reason for rail in reversed(rails) for host, reason in rail.failed.items()}
    return {
        "ok": not failed,
        "hosts": len(hosts),
        "seconds": round(seconds, 3),
        **outcome(failed),
        "names": [{"name": rail.template or "{}", **outcome(rail.failed)} for rail in rails],
    }


def _summarise(hosts: list[str], rails: Sequence[_Rail], seconds: float) -> None:
    for rail in rails:
        failed = rail.failed
        end = f"as {printable(str(rail.template))}" if rails[1:] else f"in {seconds:.1f} s"
        print(f"warmed {len(hosts) - len(failed):,} of {counted(len(hosts), 'host')} {end}")
        if failed:
            print(paint("failed:", "red"), printable(fold(failed)))
            reasons = _by_reason(failed)
            for reason, names in reasons.items():
                print(" ", printable(f"{names}: " * (len(reasons) > 1) + reason))


def _advise(rails: Sequence[_Rail], arguments: argparse.Namespace) -> None:
    rail = next((each for each in rails if each.failed), None)
    if rail is None:
        return
    name = apply_template(rail.template, next(iter(rail.failed)))
    flag = f"-f {arguments.format} " if arguments.format not in (None, "i") else ""
    print(f"  `acme doctor {flag}{printable(name)}` looks into one of them")
    if not (arguments.name or arguments.source) and any(
        isinstance(error, libacm.BadSource) and guess(host).format == "n"
        for host, error in rail.errors.items()
    ):
        print("  if these are Ethernet names, give the IPoIB ones, as in --name '{}-ib'")

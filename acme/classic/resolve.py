"""`acme -d`: resolve each destination from each source."""

from __future__ import annotations

import itertools

import attrs

from libacm import AcmError, Client, PathRecord, operations
from libacm.addresses import Address
from libacm.blocking import run
from libacm.errors import bad_argument
from libacm.queries import Answer, Outcome, Query, address_query, nodelay_flag, path_query
from libacm.wire import QUERY_SA

from ..hosts.operands import Operand, read_operands, read_sources
from ..terminal import progress
from .flags import Flags
from .output import Report, reason

_PATH_LINES = """\
Path information
  dgid: {0.dgid}
  sgid: {0.sgid}
  dlid: {0.dlid}
  slid: {0.slid}
  flow label: {0.flow_label:#x}
  hop limit: {0.hop_limit}
  tclass: {0.traffic_class}
  reversible: {0.reversible:d}
  pkey: {0.pkey:#x}
  sl: {0.sl}
  mtu: {0.mtu}
  rate: {0.rate}
  packet lifetime: {0.packet_lifetime}"""
_BATCH = 50_000  # a whole subnet; each lookup takes about 1 kB until it is printed
_C_FUNCTIONS = {"i": "ip", "n": "name", "l": "path", "g": "path"}


@attrs.define
class _Lookup:
    destination: Operand
    source: Operand | None
    parse_error: str | None = None  # C's own line, for text that is not in its format
    answer: Answer | None = None  # to the last repetition
    errors: list[AcmError] = attrs.Factory(list)
    verification: Outcome | None = None

    def query(self, flags: int) -> Query | AcmError:
        try:
            source = self._address(self.source, "source") if self.source else None
            role = "dest" if self.destination.format == "g" else "destination"
            destination = self._address(self.destination, role)
        except ValueError as error:
            return bad_argument(error)
        if source and source.is_ip and destination.is_ip and source.type != destination.type:
            self.parse_error = "source and destination address families don't match"
            return bad_argument("give both as IPv4 or both as IPv6")
        return address_query(destination, source, flags)

    def _address(self, operand: Operand, role: str) -> Address:
        try:
            return operand.address()
        except ValueError:
            if operand.format in "ig":
                self.parse_error = f"inet_pton error on {role} address ({operand}): 0x0"
            raise

    @property
    def error(self) -> AcmError | None:
        if isinstance(self.verification, AcmError):
            return self.verification
        return self.errors[-1] if self.errors else None


def show_paths(client: Client, flags: Flags, report: Report) -> bool:
    destinations = read_operands(flags.destinations or (), flags.address_format, flags.call_timeout)
    sources = read_sources(flags.sources or (), flags.address_format, flags.call_timeout)
    each_source: list[Operand | None] = [*sources] or [None]
    pairs = itertools.product(destinations, each_source)
    report.line(f"Service: {report.service}")
    has_failed = False
    while lookups := [_Lookup(*pair) for pair in itertools.islice(pairs, _BATCH)]:
        _resolve(client, lookups, flags)
        if flags.verify:
            _verify(client, lookups)
        for lookup in lookups:
            _show(lookup, flags, report)
        has_failed = has_failed or any(lookup.error for lookup in lookups)
    return not has_failed


def _resolve(client: Client, lookups: list[_Lookup], flags: Flags) -> None:
    """As `resolve_many` does it, but keeping the source that the daemon chose."""
    queries = [lookup.query(nodelay_flag(flags.cached_only)) for lookup in lookups]
    with progress(len(queries) * flags.repetitions, "resolving") as advance:
        for _ in range(flags.repetitions):
            outcomes = run(client, operations.resolve_all, queries, advance)
            for lookup, outcome in zip(lookups, outcomes):
                lookup.answer = outcome if isinstance(outcome, Answer) else None
                if isinstance(outcome, AcmError):
                    lookup.errors.append(outcome)


def _verify(client: Client, lookups: list[_Lookup]) -> None:
    found = [(each, path_query(each.answer.path, QUERY_SA)) for each in lookups if each.answer]
    with progress(len(found), "verifying") as advance:
        outcomes = run(client, operations.resolve_all, [query for _, query in found], advance)
    for (lookup, _), outcome in zip(found, outcomes):
        lookup.verification = outcome


def _show(lookup: _Lookup, flags: Flags, report: Report) -> None:
    path, chosen_source = lookup.answer or (None, None)
    source = lookup.source or chosen_source
    report.line(f"Destination: {lookup.destination}")
    if lookup.source or (chosen_source and flags.repetitions == 1):
        report.line(f"Source: {source}")
    function = f"ib_acm_resolve_{_C_FUNCTIONS[lookup.destination.format]}"
    for error in lookup.errors:
        report.line(lookup.parse_error or f"{function} failed: {reason(error)}")
    if path:
        report.line(_PATH_LINES.format(path))
    verified = None if lookup.verification is None else isinstance(lookup.verification, Answer)
    if isinstance(lookup.verification, AcmError):
        report.line(f"SA verification: failed {reason(lookup.verification)}")
    elif verified:
        report.line("SA verification: success")
    report.record(
        lookup.error,
        destination=str(lookup.destination),
        source=source and str(source),
        path=path_record(path) if path and flags.json else None,
        verified=verified,
    )
    report.line()


def path_record(path: PathRecord) -> dict[str, object]:
    return {**attrs.asdict(path), "mtu_bytes": path.mtu_bytes, "rate_gbps": path.rate_gbps}

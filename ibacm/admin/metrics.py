"""A daemon's status in Prometheus's text format. Import this only when metrics are wanted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from libacm.addresses import printable

from ..base.counter_names import COUNTER_METRICS
from .schema import LookupTimes, PortId, PortStatus, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PORT_LABELS = ["device", "port"]
_ENDPOINT_LABELS = [*_PORT_LABELS, "pkey"]

# A metric's name, its field of `PortStatus`, and its meaning.
_PORT_METRICS = [
    ("ibacm_port_active", "active", "Whether the InfiniBand port is active."),
    ("ibacm_port_lid", "lid", "The port's base LID."),
    ("ibacm_port_sm_lid", "sm_lid", "The LID of the port's subnet manager."),
    ("ibacm_port_rate_bytes_per_second", "rate_bytes", "The active link's data rate."),
    ("ibacm_port_mtu_bytes", "mtu_bytes", "The active link's MTU."),
    ("ibacm_port_used", "was_used", "Whether the port has been active since the last cold start."),
    ("ibacm_port_events_total", "events", "Port events, such as a new link, LID or SM."),
    (
        "ibacm_port_sa_answer_time_seconds",
        "sa_answer_time",
        "When the SA last answered the port, in Unix time; 0 for never.",
    ),
    (
        "ibacm_port_sa_timeout_time_seconds",
        "sa_timeout_time",
        "When a query to the SA last timed out, in Unix time; 0 for never.",
    ),
]
# By field of `Tally`.
_USAGE_METRICS = {
    "requests": "Requests for a path.",
    "cached": "Requests answered from the cache.",
    "failed": "Requests that got an error.",
    "queries_sent": "SA queries sent for the requests.",
    "queries_saved": "SA queries that the callers did not have to send.",
    "declined": "Requests declined while observing.",
    "would_hit": "Declined requests that the cache could have answered.",
    "audits_agreed": "Samples of the declined requests in which the SA agreed with the cache.",
    "audits_differed": "Samples of the declined requests in which the SA differed from the cache.",
}
# By field of `AuditCounts`.
_AUDIT_METRICS = {
    "audits": ("ibacm_audits_total", "Cached routes that were compared with the SA's."),
    "mismatches": (
        "ibacm_audit_mismatches_total",
        "Audits that found a change which probably concerns other routes too.",
    ),
    "changed_peers": (
        "ibacm_audit_changed_peers_total",
        "Audits that found that one peer had moved or left.",
    ),
}
# By field of `Source`.
_SOURCE_METRICS = {
    "loaded": "Whether the route table or preload file is in the cache.",
    "trusted": "Whether the rows of the table or file are served without a check.",
    "rows": "Rows taken from the table or file.",
    "age_seconds": "Time since the table was fetched, or the file read.",
}


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def exposition(families: Iterable[Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fixed(families))
    return generate_latest(registry)


def metrics_of(status: Status | None) -> Iterator[Metric]:
    """None stands for a daemon that does not answer."""
    yield GaugeMetricFamily("ibacm_up", "Whether the host's daemon answered.", status is not None)
    if status is not None:
        yield from _of_the_daemon(status)
        yield from _of_the_endpoints(status)
        yield from _of_the_ports(status.ports)
        yield from _of_the_callers(status)
        yield _family(
            "ibacm_port_missing",
            "1 for a port that has been active, and whose adapter has gone.",
            _PORT_LABELS,
            ((_port_labels(port), 1) for port in status.missing_ports),
        )
        yield _of_the_lookups(status.lookups)


def _of_the_daemon(status: Status) -> Iterator[Metric]:
    build = GaugeMetricFamily("ibacm_build_info", "The daemon's version.", labels=["version"])
    build.add_metric([status.version], 1)
    yield build
    yield GaugeMetricFamily(
        "ibacm_start_time_seconds", "When the daemon started, in Unix time.", status.start_time
    )
    if status.restarts is not None:
        yield CounterMetricFamily(
            "ibacm_restarts_total", "Restarts and crashes that kept the clients.", status.restarts
        )
    yield GaugeMetricFamily("ibacm_clients", "Open client connections.", status.clients)
    yield GaugeMetricFamily(
        "ibacm_endpoints", "Ports and partitions being served.", len(status.endpoints)
    )
    yield CounterMetricFamily(
        "ibacm_daemon_resolve_total",
        "Resolve requests received, with those that fit no endpoint.",
        status.counters.resolve,
    )
    yield CounterMetricFamily(
        "ibacm_daemon_error_total",
        "Resolve requests that failed, other than with no data, with those that fit no endpoint.",
        status.counters.error,
    )
    yield _split("ibacm_retries_total", "Requests sent again.", "stage", status.retries)
    yield _split(
        "ibacm_timeouts_total",
        "Requests given up for want of a reply.",
        "stage",
        status.timeouts,
    )
    yield _split("ibacm_drops_total", "Datagrams received and dropped.", "reason", status.drops)
    yield CounterMetricFamily(
        "ibacm_sa_busy_total", "Busy replies from the subnet administrator.", status.sa_busy
    )
    yield CounterMetricFamily(
        "ibacm_stale_answers_total",
        "Requests answered with a path that could not be confirmed in time.",
        status.stale_answers,
    )


def _of_the_callers(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "ibacm_observing", "Whether jobs and the kernel are being declined.", status.observing
    )
    for field, meaning in _USAGE_METRICS.items():
        counts = {kind: getattr(tally, field) for kind, tally in status.usage.items()}
        yield _split(f"ibacm_usage_{field}_total", meaning, "kind", counts)


def _split(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    return _family(name, meaning, [label], (([value], count) for value, count in counts.items()))


def _family(
    name: str, meaning: str, labels: list[str], samples: Iterable[tuple[list[str], float | None]]
) -> Metric:
    """A sample of None is left out: it does not apply, or an older daemon does not report it."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, meaning, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric(values, number)
    return family


def _port_labels(port: PortId) -> list[str]:
    return [printable(port.device), str(port.port)]


def _of_the_endpoints(status: Status) -> Iterator[Metric]:
    endpoints = [([*_port_labels(each), f"{each.pkey:#06x}"], each) for each in status.endpoints]
    for index, (name, meaning) in enumerate(COUNTER_METRICS):
        counts = ((labels, each.counters[index]) for labels, each in endpoints)
        yield _family(name, meaning, _ENDPOINT_LABELS, counts)
    yield _family(
        "ibacm_cache_entries",
        "Cache entries.",
        [*_ENDPOINT_LABELS, "state"],
        (
            ([*labels, state.lower()], count)
            for labels, each in endpoints
            for state, count in each.entries.items()
        ),
    )
    yield _family(
        "ibacm_group_joined",
        "Whether the endpoint is in the multicast group that carries address requests.",
        _ENDPOINT_LABELS,
        (
            (labels, bool(each.group) and not each.group_problem)
            for labels, each in endpoints
            if each.group or each.group_problem  # under addr_prot none it has neither
        ),
    )
    yield _family(
        "ibacm_address_conflicts",
        "Addresses of the endpoint that another port claims too.",
        _ENDPOINT_LABELS,
        ((labels, len(each.conflicts)) for labels, each in endpoints),
    )
    for field, (name, meaning) in _AUDIT_METRICS.items():
        audits = ((labels, getattr(each.audits, field, None)) for labels, each in endpoints)
        yield _family(name, meaning, _ENDPOINT_LABELS, audits)
    for field, meaning in _SOURCE_METRICS.items():
        samples = (
            ([*labels, source.kind], getattr(source, field))
            for labels, each in endpoints
            for source in each.sources
        )
        yield _family(f"ibacm_source_{field}", meaning, [*_ENDPOINT_LABELS, "kind"], samples)


def _of_the_ports(ports: Sequence[PortStatus]) -> Iterator[Metric]:
    for name, field, meaning in _PORT_METRICS:
        samples = ((_port_labels(port), getattr(port, field)) for port in ports)
        yield _family(name, meaning, _PORT_LABELS, samples)


def _of_the_lookups(lookups: Mapping[str, LookupTimes]) -> Metric:
    family = HistogramMetricFamily(
        "ibacm_lookup_duration_seconds",
        "How long it took to look up what was not in the cache.",
        labels=["outcome"],
    )
    for outcome, histogram in lookups.items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.buckets)))
        family.add_metric([outcome], buckets, histogram.seconds)
    return family

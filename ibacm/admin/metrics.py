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

from ..counter_names import COUNTER_METRICS
from .schema import EndpointStatus, LookupTimes, PortId, PortStatus, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PORT_LABELS = ["device", "port"]
_ENDPOINT_LABELS = [*_PORT_LABELS, "pkey"]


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
        yield from _of_the_endpoints(status.endpoints)
        yield _of_the_ports(status.ports)
        yield _of_the_lookups(status.lookups)


def _of_the_daemon(status: Status) -> Iterator[Metric]:
    build = GaugeMetricFamily("ibacm_build_info", "The daemon's version.", labels=["version"])
    build.add_metric([status.version], 1)
    yield build
    yield GaugeMetricFamily(
        "ibacm_start_time_seconds", "When the daemon started, in Unix time.", status.start_time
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


def _split(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _port_labels(port: PortId) -> list[str]:
    return [printable(port.device), str(port.port)]


def _of_the_endpoints(endpoints: Sequence[EndpointStatus]) -> list[Metric]:
    counters = [CounterMetricFamily(*each, labels=_ENDPOINT_LABELS) for each in COUNTER_METRICS]
    entries = GaugeMetricFamily(
        "ibacm_cache_entries", "Cache entries.", labels=[*_ENDPOINT_LABELS, "state"]
    )
    joined = GaugeMetricFamily(
        "ibacm_group_joined",
        "Whether the endpoint is in the multicast group that carries address requests.",
        labels=_ENDPOINT_LABELS,
    )
    for endpoint in endpoints:
        labels = [*_port_labels(endpoint), f"{endpoint.pkey:#06x}"]
        for family, count in zip(counters, endpoint.counters):
            family.add_metric(labels, count)
        for state, count in endpoint.entries.items():
            entries.add_metric([*labels, state.lower()], count)
        joined.add_metric(labels, bool(endpoint.group) and not endpoint.group_problem)
    return [*counters, entries, joined]


def _of_the_ports(ports: Sequence[PortStatus]) -> Metric:
    family = GaugeMetricFamily(
        "ibacm_port_active", "Whether the InfiniBand port is active.", labels=_PORT_LABELS
    )
    for port in ports:
        family.add_metric(_port_labels(port), port.active)
    return family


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

"""What the seven counters are called in Prometheus, for one daemon and for a fleet alike."""

from __future__ import annotations

from typing import NamedTuple


class CounterMetric(NamedTuple):
    name: str
    help: str


# In wire order, so that it zips with a `libacm.Counters`.
COUNTER_METRICS = (
    CounterMetric("ibacm_error_total", "Resolve requests that failed, other than with no data."),
    CounterMetric("ibacm_resolve_total", "Resolve requests received."),
    CounterMetric("ibacm_no_data_total", "Resolve requests answered with no data."),
    CounterMetric("ibacm_addr_query_total", "Address lookups begun."),
    CounterMetric("ibacm_addr_cache_total", "Requests that found a cached address but no route."),
    CounterMetric("ibacm_route_query_total", "Path queries sent to the subnet administrator."),
    CounterMetric("ibacm_route_cache_total", "Requests answered from the cache."),
)

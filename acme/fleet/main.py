"""`acme -P HOSTS`: the counters of many daemons, as CSV, JSON or Prometheus text."""

from __future__ import annotations

import sys

from libacm.addresses import printable
from libacm.reports import COUNTER_TITLES

from ..classic.flags import Flags
from ..classic.output import error_record, write_csv
from ..hosts.hostlist import read_hosts
from ..terminal import complain, print_json
from .output import FailureLog
from .polling import DEFAULT_TIMEOUT, Sample, poll
from .watching import watch


def show_fleet(flags: Flags) -> int:
    try:
        hosts = flags.services if flags.fleet is None else read_hosts(flags.fleet)
    except ValueError as error:
        complain(error)
        return 1
    if flags.watch:
        # A host that hangs should not slow the watch of the others.
        timeout = flags.timeout or min(DEFAULT_TIMEOUT, max(flags.watch, 1))
        watch(hosts, flags.watch, timeout, flags.json)
    samples = poll(hosts, flags.timeout or DEFAULT_TIMEOUT)
    if flags.prometheus:
        sys.stdout.write(_exposition(samples))
    elif flags.json:
        print_json([_record(sample) for sample in samples])
    else:
        blank = [""] * len(COUNTER_TITLES)
        write_csv([["Destination", *COUNTER_TITLES]])
        write_csv([sample.host, *(sample.counters or blank)] for sample in samples)
    FailureLog().report(samples)
    return 1 if any(sample.error for sample in samples) else 0


def _record(sample: Sample) -> dict[str, object]:
    return {
        "service": sample.host,
        "endpoint": None,
        "counters": sample.counters and sample.counters._asdict(),
        "error": error_record(sample.error),
    }


def _exposition(samples: list[Sample]) -> str:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    from ibacm.admin.metrics import exposition
    from ibacm.base.counter_names import COUNTER_METRICS

    up = GaugeMetricFamily("ibacm_up", "Whether the host's daemon answered.", labels=["host"])
    counters = [CounterMetricFamily(*metric, labels=["host"]) for metric in COUNTER_METRICS]
    # A host that was typed twice must not repeat its series.
    for host, sample in {printable(each.host): each for each in samples}.items():
        up.add_metric([host], sample.error is None)
        for family, count in zip(counters, sample.counters or ()):
            family.add_metric([host], count)
    return exposition([up, *counters]).decode()

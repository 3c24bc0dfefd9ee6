"""`acme -P HOSTS --watch SECONDS`: rates and hit ratios, until interrupted."""

from __future__ import annotations

import datetime
import json
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from libacm import Counters
from libacm.addresses import printable
from libacm.reports import COUNTER_TITLES

from ..classic.output import error_record, write_csv
from ..terminal import is_terminal, paint, table
from .output import FailureLog, advice_for
from .polling import Sample, poll

Rates = dict[str, float]  # per second, by the counter's name

_CSV_HEADER = [
    "Time",
    "Destination",
    *(f"{title.removesuffix(' Count')}/s" for title in COUNTER_TITLES),
    "Hit Ratio",
]
_TABLE_COLUMNS = {
    "resolve": "RESOLVE/s",
    "error": "ERROR/s",
    "no_data": "NODATA/s",
    "addr_query": "ADDR/s",
    "route_query": "SA/s",
}
_HOME, _CLEAR_BELOW, _CLEAR_LINE = "\x1b[H", "\x1b[J", "\x1b[K"
_CLIP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Row(NamedTuple):
    sample: Sample
    rates: Rates | None  # None until the host has answered twice


def rates_between(before: Counters, after: Counters, seconds: float) -> Rates:
    """A counter that fell means a restart, after which all of them have counted from zero."""
    restarted = any(new < old for old, new in zip(before, after))
    return {
        name: (new if restarted else new - old) / seconds
        for name, old, new in zip(Counters._fields, before, after)
    }


def hit_ratio(rates: Rates | None) -> float | None:
    if not rates or not rates["resolve"]:
        return None
    return min(1.0, rates["route_cache"] / rates["resolve"])


def watch(hosts: Sequence[str | None], interval: float, timeout: float, as_json: bool) -> NoReturn:
    hosts = list(dict.fromkeys(hosts))
    live = is_terminal(sys.stdout) and not as_json
    if not (live or as_json):
        write_csv([_CSV_HEADER])
    failures = FailureLog()
    last_good: dict[str, Sample] = {}
    first = True
    while True:
        due = time.monotonic() + interval
        samples = poll(hosts, timeout)
        rows = [Row(sample, _rates(last_good.get(sample.host), sample)) for sample in samples]
        last_good.update((sample.host, sample) for sample in samples if sample.counters)
        now = datetime.datetime.now().astimezone()
        if live:
            _draw(rows, f"{now:%H:%M:%S}  every {interval:g} s; Ctrl-C ends it")
        else:
            if not first:
                stamp = now.isoformat(timespec="seconds" if interval >= 1 else "milliseconds")
                (_print_json if as_json else _print_csv)(rows, stamp)
            failures.report(samples)
        first = False
        time.sleep(max(0.0, due - time.monotonic()))


def _rates(before: Sample | None, after: Sample) -> Rates | None:
    if not (before and before.counters and after.counters):
        return None
    return rates_between(before.counters, after.counters, after.time - before.time)


def _print_csv(rows: list[Row], stamp: str) -> None:
    def cells(rates: Rates | None) -> list[str]:
        ratio = hit_ratio(rates)
        per_second = [f"{rates[name]:.2f}" if rates else "" for name in Counters._fields]
        return [*per_second, "" if ratio is None else f"{ratio:.3f}"]

    write_csv([stamp, sample.host, *cells(rates)] for sample, rates in rows)


def _print_json(rows: list[Row], stamp: str) -> None:
    for sample, rates in rows:
        record = {
            "time": stamp,
            "service": sample.host,
            "rates": rates,
            "hit_ratio": hit_ratio(rates),
            "error": error_record(sample.error),
        }
        print(json.dumps(record))


def _draw(rows: list[Row], title: str) -> None:
    frame = f"{_CLEAR_LINE}\n".join(screen(rows, title, *shutil.get_terminal_size()))
    sys.stdout.write(f"{_HOME}{_CLIP}{frame}{_CLEAR_LINE}\n{_WRAP}{_CLEAR_BELOW}")
    sys.stdout.flush()


def screen(rows: list[Row], title: str, width: int, height: int) -> list[str]:
    """The lines of one frame. If the hosts do not all fit, the failed and the busiest are shown."""
    footer = []
    if advice := advice_for([row.sample for row in rows]):
        footer = ["", *textwrap.wrap(advice, max(width - 1, 20))]
    # The title, the header, the total and the cursor take a line each.
    free_lines = max(2, height - len(footer) - 4)
    shown = rows
    if len(rows) > free_lines:
        shown = sorted(rows, key=_priority, reverse=True)[: free_lines - 1]
        footer.insert(0, f"and {len(rows) - len(shown)} more hosts")
    cells = [[printable(sample.host), *_figures(rates)] for sample, rates in shown]
    if len(rows) > 1:
        known = [row.rates for row in rows if row.rates]
        total = {name: sum(rates[name] for rates in known) for name in Counters._fields}
        up = sum(row.sample.error is None for row in rows)
        cells.append([f"total ({up} of {len(rows)} up)", *_figures(total if known else None)])
    header, *lines = table(["HOST", *_TABLE_COLUMNS.values(), "HITS"], cells).split("\n")
    host_width = max(len("HOST"), *(len(row[0]) for row in cells))
    for index, (sample, _) in enumerate(shown):
        if sample.error:  # show the reason instead of the figures
            lines[index] = f"{lines[index][:host_width]}  {paint(printable(sample.reason), 'red')}"
    return [title, header, *lines, *footer]


def _priority(row: Row) -> tuple[bool, float]:
    return row.sample.error is not None, row.rates["resolve"] if row.rates else 0


def _figures(rates: Rates | None) -> list[str]:
    ratio = hit_ratio(rates)
    per_second = [f"{rates[name]:.1f}" if rates else "-" for name in _TABLE_COLUMNS]
    return [*per_second, "-" if ratio is None else f"{ratio:.0%}"]

"""Findings about many hosts, with the equal ones grouped under folded node sets."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from libacm.addresses import printable

from ..hosts.nodeset import fold
from ..terminal import Style, is_terminal, paint
from .findings import Result

STYLES: dict[str, Style] = {"ok": "green", "note": "yellow", "skipped": "dim", "broken": "red"}

# A fault early in this list can cause those after it.
_ROOT_CAUSE_FIRST = [
    *["SM", "device", "port", "daemon", "privileges", "source", "partition", "group", "conflicts"],
    *["address", "route", "cached path"],
]
_WIDEST_LABEL = 40


class Observation(NamedTuple):
    host: str  # that it is listed under
    result: Result
    here: str = ""
    peer: str = ""


class Row(NamedTuple):
    hosts: list[str]
    result: Result

    def to_json(self) -> dict[str, object]:
        check, verdict, detail, fix, title, _ = self.result
        return {
            "nodes": fold(self.hosts),
            "hosts": self.hosts,
            "verdict": verdict,
            "check": check or None,
            "title": title or check or None,
            "detail": detail,
            "fix": fix,
        }


def summarize(healthy: dict[str, str], observations: Sequence[Observation]) -> list[Row]:
    """`healthy` has a remark, perhaps empty, for each host that is fine unless a fault is its."""
    faults = sorted(
        (each for each in observations if each.result.is_broken),
        key=lambda each: (_ROOT_CAUSE_FIRST.index(each.result.check), not each.result.blames_peer),
    )
    first_fault: dict[str, Result] = {}
    for each in faults:
        first_fault.setdefault(each.host, each.result)
    shown = [
        Observation(host, Result("", "ok", remark))
        for host, remark in sorted(healthy.items(), key=lambda item: item[1])
        if host not in first_fault
    ]
    # Faults on the way to different peers can have different causes, so those all stay.
    shown += [
        each
        for each in faults
        if each.result == first_fault[each.host] or (each.peer and not each.result.blames_peer)
    ]
    shown += [each for each in observations if each.result.verdict == "note"]
    groups: dict[Result, list[Observation]] = {}
    for each in shown:
        groups.setdefault(each.result, []).append(each)
    hosts = dict.fromkeys([*healthy, *(each.host for each in shown)])
    order = {host: index for index, host in enumerate(hosts)}
    return [
        Row(
            sorted({each.host for each in group}, key=order.__getitem__),
            result.naming(
                fold(each.here for each in group if each.here),
                fold(each.peer for each in group if each.peer),
            ),
        )
        for result, group in groups.items()
    ]


def lines_of(rows: Sequence[Row]) -> Iterator[str]:
    labels = [printable(fold(row.hosts)) for row in rows]
    width = max((len(label) for label in labels if len(label) <= _WIDEST_LABEL), default=0)
    for label, (_, result) in zip(labels, rows):
        if result.fix:
            title = f"{result.title or result.check}:"
            text = f"{result.detail}. {result.fix[0].upper()}{result.fix[1:]}"
        else:
            title, text = result.verdict + ":" * (result.verdict == "note"), result.detail
        line = wrap(f"{title} {text}".rstrip(), width + 2).removeprefix(title)
        yield f"{label:<{width}}  {paint(title, STYLES[result.verdict])}{line}"


def wrap(text: str, margin: int) -> str:
    """In a pipe each finding stays on one line."""
    width = shutil.get_terminal_size().columns - margin
    if not is_terminal(sys.stdout) or width < 20:
        return printable(text)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * margin).join(lines)

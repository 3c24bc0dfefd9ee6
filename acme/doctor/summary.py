"""Findings about many hosts, with the equal ones grouped under folded node sets."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import attrs

from libacm.addresses import printable

from ..hosts.nodeset import fold
from ..terminal import Style, is_terminal, paint
from .findings import Finding

STYLES: dict[str, Style] = {"ok": "green", "note": "yellow", "skipped": "dim", "broken": "red"}

# A fault early in this list can cause those after it.
_ROOT_CAUSE_FIRST = [
    *["SM", "device", "port", "daemon", "privileges", "source", "partition", "group", "conflicts"],
    *["address", "route", "cached path"],
]
_WIDEST_LABEL = 40


def summarize(healthy: dict[str, str], findings: Sequence[Finding]) -> list[Finding]:
    """Merge equal findings, each of which is listed under one host.

    `healthy` has a remark, perhaps empty, for each host that is fine unless a fault is its.
    """
    faults = sorted(
        (each for each in findings if each.is_broken),
        key=lambda each: (_ROOT_CAUSE_FIRST.index(each.check), not each.blames_peer),
    )
    first_fault: dict[tuple[str, ...], Finding] = {}
    for each in faults:
        first_fault.setdefault(each.hosts, each)
    shown = [
        Finding(remark).under(host)
        for host, remark in sorted(healthy.items(), key=lambda item: item[1])
        if (host,) not in first_fault
    ]
    # What a host's peers blame it for is a symptom of its first fault.
    shown += [each for each in faults if not each.blames_peer or each == first_fault[each.hosts]]
    shown += [each for each in findings if each.verdict == "note"]
    groups: dict[Finding, list[Finding]] = {}
    for each in shown:
        groups.setdefault(each, []).append(each)
    all_hosts = dict.fromkeys([*healthy, *(each.hosts[0] for each in shown)])
    order = {host: index for index, host in enumerate(all_hosts)}
    merged = []
    for finding, group in groups.items():
        hosts = sorted({each.hosts[0] for each in group}, key=order.__getitem__)
        here, peer = fold(each.here for each in group), fold(e.peer for e in group if e.peer)
        merged.append(attrs.evolve(finding.naming(here, peer), hosts=tuple(hosts)))
    return merged


def as_json(finding: Finding) -> dict[str, object]:
    return {
        "nodes": fold(finding.hosts),
        "hosts": finding.hosts,
        "verdict": finding.verdict,
        "check": finding.check or None,
        "title": finding.title or finding.check or None,
        "detail": finding.detail,
        "fix": finding.fix,
    }


def lines_of(findings: Sequence[Finding]) -> Iterator[str]:
    labels = [printable(fold(each.hosts)) for each in findings]
    width = max((len(label) for label in labels if len(label) <= _WIDEST_LABEL), default=0)
    for label, finding in zip(labels, findings):
        if fix := finding.fix:
            title = f"{finding.title or finding.check}:"
            text = f"{finding.detail}. {fix[0].upper()}{fix[1:]}"
        else:
            title, text = finding.verdict + ":" * (finding.verdict == "note"), finding.detail
        line = wrap(f"{title} {text}".rstrip(), width + 2).removeprefix(title)
        yield f"{label:<{width}}  {paint(title, STYLES[finding.verdict])}{line}"


def wrap(text: str, margin: int) -> str:
    """In a pipe each finding stays on one line."""
    width = shutil.get_terminal_size().columns - margin
    if not is_terminal(sys.stdout) or width < 20:
        return printable(text)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * margin).join(lines)

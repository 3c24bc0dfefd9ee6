"""Node sets as Slurm writes them: `node[001-003,7]-ib,login1`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

MAX_NAMES = 1_000_000

_BALANCED = re.compile(r"[^\[\]]*(?:\[[^\[\]]*\][^\[\]]*)*")
_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^\[,\s])+")
# Brackets with a colon inside hold an IPv6 address, as in [::1]:6125, and stay as they are.
_RANGES = re.compile(r"\[([^\]:]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")


def expand(text: str) -> list[str]:
    """The names in the order typed, repeats included. Raises ValueError, saying what is wrong."""
    if not _BALANCED.fullmatch(text):
        raise ValueError(f"the brackets of {text!r} do not pair up")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        pieces = _RANGES.split(entry)
        groups = [[_parse_range(item) for item in group.split(",")] for group in pieces[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if len(names) + count > MAX_NAMES:
            raise ValueError(f"{text!r} has more than {MAX_NAMES:,} names")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in group for number in numbers]
            for group in groups
        ]
        names += map("".join, itertools.product(*choices))
    if not names:
        raise ValueError(f"{text!r} names no host")
    return names


def _parse_range(text: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded."""
    match = _RANGE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is neither a number nor a range such as 001-128")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range {text!r} runs backwards")
    return range(first, last + 1), len(match[1])


def fold(names: Iterable[str]) -> str:
    """A short node set for these names, sorted and without repeats."""
    from ClusterShell.NodeSet import NodeSet

    # ClusterShell would take other characters for its own operators, groups or wildcards.
    unique = set(names)
    plain = {name for name in unique if re.fullmatch(r"[A-Za-z0-9_.-]+", name)}
    folded = [str(NodeSet.fromlist(sorted(plain)))] if plain else []
    return ",".join(folded + sorted(unique - plain))

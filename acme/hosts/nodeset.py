"""Node sets as Slurm writes them: `node[001-003,7]-ib,login1`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from ibacm.config.lines import quoted

MAX_NAMES = 1_000_000
MAX_CHARACTERS = 64 * MAX_NAMES

_ONE_NAME = re.compile(r"[^\[\],\s]+")
_BALANCED = re.compile(r"[^\[\]]*(?:\[[^\[\]]*\][^\[\]]*)*")
_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^\[,\s])+")
# Brackets with a colon inside hold an IPv6 address, as in [::1]:6125, and stay as they are.
_RANGES = re.compile(r"\[([^\]:]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")


class Budget:
    """Measures node sets without expanding them, so that too many are refused at once."""

    def __init__(self) -> None:
        self._names = self._characters = 0

    def reserve(self, text: str) -> None:
        """Raises ValueError if the text is bad, or too much together with the earlier ones."""
        subject = f"{quoted(text)}{', with the hosts before it,' if self._names else ''}"
        for pieces, groups in map(_parse, split(text)):
            count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
            digits = sum(
                max(max(width, len(str(numbers[-1]))) for numbers, width in group)
                for group in groups
            )
            self._names += count
            self._characters += count * (digits + sum(map(len, pieces[::2])))
            if self._names > MAX_NAMES:
                raise ValueError(f"{subject} has more than {MAX_NAMES:,} names")
            if self._characters > MAX_CHARACTERS:
                raise ValueError(f"{subject} expands to more than {MAX_CHARACTERS:,} characters")


def split(text: str) -> list[str]:
    """Split at the commas and spaces outside brackets. Raises ValueError."""
    if not _BALANCED.fullmatch(text):
        raise ValueError(f"the brackets of {quoted(text)} do not pair up")
    return _ENTRY.findall(text)


def expand(text: str) -> list[str]:
    """The names in the order typed, repeats included. Raises ValueError, saying what is wrong."""
    if _ONE_NAME.fullmatch(text):
        return [text]
    Budget().reserve(text)
    names: list[str] = []
    for pieces, groups in map(_parse, split(text)):
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in group for number in numbers]
            for group in groups
        ]
        names += map("".join, itertools.product(*choices))
    if not names:
        raise ValueError(f"{quoted(text)} names no host")
    return names


def _parse(entry: str) -> tuple[list[str], list[list[tuple[range, int]]]]:
    """The entry cut at its brackets, and the ranges in each pair of them."""
    pieces = _RANGES.split(entry)
    return pieces, [[_parse_range(item) for item in group.split(",")] for group in pieces[1::2]]


def _parse_range(text: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded."""
    match = _RANGE.fullmatch(text)
    if not match:
        raise ValueError(f"{quoted(text)} is neither a number nor a range such as 001-128")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range {quoted(text)} runs backwards")
    return range(first, last + 1), len(match[1])


def fold(names: Iterable[str]) -> str:
    """A short node set for these names, sorted and without repeats."""
    from ClusterShell.NodeSet import NodeSet

    # ClusterShell would take other characters for its own operators, groups or wildcards.
    by_port: dict[str, list[str]] = {}
    others = []
    for name in sorted(set(names)):
        if plain := re.fullmatch(r"([A-Za-z0-9_.-]+)(:[0-9]+|)", name):
            by_port.setdefault(plain[2], []).append(plain[1])
        else:
            others.append(name)
    folded = [
        entry + port
        for port, hosts in sorted(by_port.items())
        for entry in split(str(NodeSet.fromlist(hosts)))
    ]
    return ",".join(folded + others)

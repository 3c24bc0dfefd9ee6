"""What a check of `acme doctor` can conclude."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

# Placeholders for the two ends of a path, so that findings that differ only in them are equal.
# Text from a daemon has no control characters, so it cannot contain them.
HERE, PEER = "\x01", "\x02"

RESTART = "`acme restart`"


class Result(NamedTuple):
    check: str
    verdict: str  # ok, note, skipped or broken
    detail: str
    fix: str | None = None
    title: str = ""  # of a fault, in a word or two
    blames_peer: bool = False

    @property
    def is_broken(self) -> bool:
        return self.verdict == "broken"

    def naming(self, here: str, peer: str) -> Result:
        names = str.maketrans({HERE: here, PEER: peer})
        fix = self.fix and self.fix.translate(names)
        return self._replace(detail=self.detail.translate(names), fix=fix)


class Broken(Exception):
    def __init__(self, cause: str, fix: str, title: str = "", *, blames_peer: bool = False) -> None:
        super().__init__(cause)
        self.fix = fix
        self.title = title
        self.blames_peer = blames_peer

    def result(self, check: str) -> Result:
        return Result(check, "broken", str(self), self.fix, self.title, self.blames_peer)


class Finding(NamedTuple):
    """What a check that passes returns."""

    text: str
    verdict: str = "ok"

    def result(self, check: str) -> Result:
        return Result(check, self.verdict, self.text)


def note(text: str) -> Finding:
    """Worth knowing, but possible on a healthy node."""
    return Finding(text, "note")


def skipped(text: str) -> Finding:
    return Finding(text, "skipped")


def run_checks(checks: Iterable[tuple[str, Callable[[], Finding]]]) -> Iterator[Result]:
    """Stops at the first that fails, since the later ones would only show its symptoms."""
    for name, check in checks:
        try:
            yield check().result(name)
        except Broken as broken:
            yield broken.result(name)
            return

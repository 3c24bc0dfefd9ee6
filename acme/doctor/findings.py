"""What a check of `acme doctor` concludes, and how checks are run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, Optional, Union

import attrs

# Placeholders for the two ends of a path, so that findings that differ only in them are equal.
# Text from a daemon has no control characters, so it cannot contain them.
HERE, PEER = "\x01", "\x02"

RESTART = "`acme restart`"

Verdict = Literal["ok", "note", "skipped", "broken"]


@attrs.frozen
class Finding:
    detail: str = ""
    verdict: Verdict = "ok"
    fix: str | None = None
    title: str = ""  # of a fault, in a word or two
    blames_peer: bool = False
    check: str = ""
    # Where it was found. These are not compared, so that one fault on many hosts is one finding.
    hosts: tuple[str, ...] = attrs.field(default=(), eq=False)  # that it is listed under
    here: str = attrs.field(default="", eq=False)
    peer: str = attrs.field(default="", eq=False)

    @property
    def is_broken(self) -> bool:
        return self.verdict == "broken"

    def under(self, host: str, here: str = "", peer: str = "") -> Finding:
        """Listed under `host`, which is also the near end of the path unless `here` is given."""
        return attrs.evolve(self, hosts=(host,), here=here or host, peer=peer)

    def naming(self, here: str, peer: str) -> Finding:
        """With the placeholders filled in."""
        names = str.maketrans({HERE: here, PEER: peer})
        fix = self.fix and self.fix.translate(names)
        return attrs.evolve(self, detail=self.detail.translate(names), fix=fix)


class Broken(Exception):
    """Ends a check with a fault. Give `check` if the fault is not the running check's."""

    def __init__(
        self, cause: str, fix: str, title: str = "", *, blames_peer: bool = False, check: str = ""
    ) -> None:
        super().__init__(cause)
        self.finding = Finding(cause, "broken", fix, title, blames_peer, check)

    def found_by(self, check: str) -> Finding:
        return attrs.evolve(self.finding, check=check)


def note(text: str, check: str = "") -> Finding:
    """Worth knowing, but possible on a healthy node."""
    return Finding(text, "note", check=check)


def skipped(text: str) -> Finding:
    return Finding(text, "skipped")


# A check returns None if it has nothing to say.
Check = Callable[[], Union[Optional[Finding], Awaitable[Optional[Finding]]]]


async def run_checks(
    checks: Mapping[str, Check], on_finding: Callable[[Finding], None] | None = None
) -> list[Finding]:
    """Stops at the first fault, since the later checks would only show its symptoms."""
    findings = []
    for name, check in checks.items():
        try:
            returned = check()
            finding = await returned if isinstance(returned, Awaitable) else returned
        except Broken as broken:
            finding = broken.finding
        if finding:
            findings.append(attrs.evolve(finding, check=finding.check or name))
            if on_finding:
                on_finding(findings[-1])
            if finding.is_broken:
                break
    return findings

"""What `acme doctor` has to go on, and what a link of its chain may conclude."""

from __future__ import annotations

import functools
from typing import NamedTuple

import attrs

import libacm
from ibacm.admin.protocol import Command, Document
from ibacm.config.options import Options
from libacm import operations
from libacm.addresses import Address
from libacm.blocking import run
from libacm.queries import Outcome, address_query

from ..control import Control, NoDaemon

_GREETING_TIMEOUT = 10.0


class Broken(Exception):
    def __init__(self, cause: str, mend: str) -> None:
        super().__init__(cause)
        self.mend = mend


class Finding(NamedTuple):
    """Of a link that is not broken."""

    text: str
    verdict: str = "ok"


def note(text: str) -> Finding:
    """Worth knowing, but a healthy node may be like this."""
    return Finding(text, "note")


def skipped(text: str) -> Finding:
    return Finding(text, "skipped")


class Patient:
    """While the daemon answers, its word counts, since our rights and our Python may differ."""

    def __init__(
        self, control: Control, destination: Address | None, source: Address | None
    ) -> None:
        self.control = control
        self.destination = destination
        self.source = source
        self.client = libacm.Client(control.service, control.timeout)
        self.status: Document = {}
        self.absence: NoDaemon | None = None
        self.read_status()

    def read_status(self) -> None:
        timeout = min(self.control.timeout, _GREETING_TIMEOUT)
        try:
            self.status = attrs.evolve(self.control, timeout=timeout).ask(Command.STATUS)
        except NoDaemon as absence:
            self.absence = absence

    def option(self, name: str) -> str:
        """The daemon's value, as the file would spell it."""
        lines = [*self.status.get("options", ()), Options().line(name)]
        return next(line for line in lines if line.startswith(f"{name} ")).partition(" ")[2]

    @functools.cached_property
    def outcome(self) -> Outcome:
        """What a job gets that asks for the destination."""
        assert self.destination
        query = address_query(self.destination, self.source, 0)
        (outcome,) = run(self.client, operations.resolve_all, [query], None)
        return outcome

"""Output of the classic tasks: the lines of `ib_acme`, or one JSON list of records."""

from __future__ import annotations

import csv
import os
import sys
from collections.abc import Iterable

from libacm import AcmError
from libacm.addresses import printable

from ..terminal import complain, print_json


def reason(error: AcmError) -> str:
    """As C words it."""
    return os.strerror(error.errno or 0)


def error_record(error: AcmError | None) -> dict[str, object] | None:
    if error is None:
        return None
    return {"type": type(error).__name__, "errno": error.errno, "message": error.strerror}


def inert(text: str) -> str:
    """Text that no spreadsheet takes for a formula, even one that splits cells at semicolons."""
    text = printable(text).replace(";", r"\x3b")
    return f"'{text}" if text.lstrip(' "').startswith(("=", "+", "-", "@")) else text


def write_csv(rows: Iterable[Iterable[object]]) -> None:
    """All CSV is printed through this."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([inert(str(cell)) for cell in row] for row in rows)


class Report:
    def __init__(self, as_json: bool) -> None:
        self.service = ""
        self._as_json = as_json
        self._records: list[dict[str, object]] = []
        self._headings: set[str] = set()

    def line(self, text: str = "") -> None:
        if not self._as_json:
            print(text)

    def row(self, *cells: object) -> None:
        if not self._as_json:
            write_csv([cells])

    def heading(self, text: str) -> None:
        """A line that is printed once, however many services are asked."""
        if text not in self._headings:
            self._headings.add(text)
            self.line(text)

    def record(self, error: AcmError | None = None, **fields: object) -> None:
        if self._as_json:
            self._records.append({"service": self.service, **fields, "error": error_record(error)})
        elif error and sys.stdout.isatty() and sys.stderr.isatty():
            # Advice is for people only: scripts read both streams, by word position.
            complain(error.strerror)

    def finish(self) -> None:
        if self._as_json:
            print_json(self._records)

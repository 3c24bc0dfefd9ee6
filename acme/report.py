"""Output of the classic tasks: the lines of `ib_acme`, or one JSON list of records."""

from __future__ import annotations

import os
import sys

from libacm import AcmError

from .terminal import complain, print_json


def reason(error: AcmError) -> str:
    """As C words it."""
    return os.strerror(error.errno or 0)


def error_record(error: AcmError | None) -> dict[str, object] | None:
    if error is None:
        return None
    return {"type": type(error).__name__, "errno": error.errno, "message": error.strerror}


class Report:
    def __init__(self, as_json: bool) -> None:
        self.service = ""
        self._as_json = as_json
        self._records: list[dict[str, object]] = []
        self._headings: set[str] = set()

    def line(self, text: str = "") -> None:
        if not self._as_json:
            print(text)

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

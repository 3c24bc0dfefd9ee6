"""How the service gives up."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class ServiceError(Exception):
    """The program cannot go on. The message is one line, fit for an administrator."""


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turn an `OSError` into a `ServiceError` that says what was being done."""
    try:
        yield
    except OSError as error:
        hint = "; run it as root" if isinstance(error, PermissionError) else ""
        raise ServiceError(f"cannot {action}: {error.strerror or error}{hint}") from error

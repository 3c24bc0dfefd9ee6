"""Before a restart: run the installed program with --dry-run, and hear whether it could serve."""

from __future__ import annotations

import json
import subprocess

import attrs
import trio

from .errors import ServiceError, trying_to
from .launch import Launch

_TIMEOUT = 60
_LONGEST_REASON = 500


@attrs.frozen
class Outcome:
    """What --dry-run prints, as JSON. Other releases read it, so keys may only be added."""

    version: str
    problems: list[str]
    tcp_port: int | None  # where it would listen without systemd


async def try_installed_program(launch: Launch) -> Outcome:
    """Raises `ServiceError` with the reason why it would not start."""
    command = launch.command("--dry-run")
    # Not in a thread, as trio would: until its exec the child has a copy of every client's
    # descriptor, and epoll would go on reporting one that the server closed meanwhile.
    with trying_to(f"run {command[0]}"):
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    try:
        output, errors = await trio.to_thread.run_sync(
            child.communicate, None, _TIMEOUT, abandon_on_cancel=True
        )
    except subprocess.TimeoutExpired:
        raise ServiceError(f"{command[0]} did not finish starting in {_TIMEOUT} s") from None
    finally:
        child.kill()
    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line.removeprefix("ibacm: ")[:_LONGEST_REASON] or f"status {child.returncode}"
        if b"usage:" in (output + errors).lower():
            reason = "it is a release that cannot take over clients, such as 0.1.0 or the C daemon"
        raise ServiceError(f"{command[0]} would not start: {reason}")
    try:
        said = json.loads(output.splitlines()[-1])
        return Outcome(*(said[field.name] for field in attrs.fields(Outcome)))
    except (LookupError, TypeError, ValueError):
        raise ServiceError(f"{command[0]} is not an ibacm that can take over clients") from None

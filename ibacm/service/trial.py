"""Before a restart: run the installed program with --dry-run, and hear whether it could serve."""

from __future__ import annotations

import json
import marshal
import os
import subprocess
from contextlib import suppress

import attrs
import trio

from ibacm.config.load import Config

from .config_files import KnownHosts
from .descriptors import read_and_close
from .errors import ServiceError, trying_to
from .launch import Launch

_HOSTS_FD = "IBACM_HOSTS_FD"
_TIMEOUT = 60
_LONGEST_REASON = 500


@attrs.frozen
class Outcome:
    """What --dry-run prints, as JSON. Other releases read it, so keys may only be added."""

    version: str
    problems: list[str]
    tcp_port: int | None  # where it would listen without systemd
    metrics_listen: tuple[str, int] | None


def leave_hosts(config: Config) -> None:
    """In a dry run. A large hosts file takes as long as all the imports, while clients wait."""
    path, fd = config.options.addr_data_file, os.environ.get(_HOSTS_FD, "")
    if fd.isdecimal() and not any(problem.file == path for problem in config.problems):
        with open(int(fd), "wb") as file:
            marshal.dump({path: config.hosts}, file)


def take_hosts(descriptors: list[int]) -> KnownHosts:
    """What this same program left a moment ago, if it is whole."""
    for fd in descriptors:
        with suppress(EOFError, TypeError, ValueError):
            return dict(marshal.loads(read_and_close(fd)))
    return {}


async def try_installed_program(launch: Launch, hosts_fd: int) -> Outcome:
    """Raises `ServiceError` with the reason why it would not start."""
    command = launch.command("--dry-run")
    # Not in a thread, as trio would: until its exec the child has a copy of every client's
    # descriptor, and epoll would go on reporting one that the server closed meanwhile.
    with trying_to(f"run {command[0]}"):
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[hosts_fd],
            env={**os.environ, _HOSTS_FD: str(hosts_fd)},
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

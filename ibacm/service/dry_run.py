"""--dry-run, with which a daemon checks before a restart that the installed program can serve."""

from __future__ import annotations

import importlib
import json
import logging
import marshal
import os
import socket
import subprocess
from contextlib import suppress

import attrs
import trio

from ibacm import __version__
from ibacm.config.files import ConfigFiles, KnownHosts
from ibacm.config.lines import ConfigError
from ibacm.config.load import Config, why_unwritable
from ibacm.daemon import Daemon
from ibacm.fabric.interface import Fabric
from ibacm.fabric.verbs import fabric_for
from ibacm.kernel.host import open_linux_host

from .descriptors import read_and_close
from .errors import ServiceError, trying_to
from .process import Launch

_HOSTS_FD = "IBACM_HOSTS_FD"
# Set if no port is served now, so that nothing is lost to a program that cannot serve any.
_SERVES_NO_PORT = "IBACM_SERVES_NO_PORT"
_TIMEOUT = 60
_LONGEST_REASON = 500


@attrs.frozen
class DryRunResult:
    """What --dry-run prints, as JSON. Other releases read it, so keys may only be added."""

    version: str
    problems: list[str]
    tcp_port: int | None  # where it would listen without systemd
    metrics_listen: tuple[str, int] | None


def dry_run(launch: Launch) -> str:
    """All of a start that can be done beside a running daemon. Raises `ServiceError`."""

    async def build_daemon(fabric: Fabric) -> None:
        log = logging.Logger("dry run", logging.CRITICAL)
        async with open_linux_host(log) as host:
            Daemon(config, fabric, host, log, socket.gethostname())

    try:
        config = ConfigFiles(launch.options_path, launch.address_path).load(strict=True)
    except ConfigError as error:
        raise ServiceError(str(error)) from error
    options = config.options
    if reason := why_unwritable(options, "lock_file"):
        raise ServiceError(reason)
    if options.metrics_listen:
        importlib.import_module("ibacm.admin.scrapes")
    fabric = fabric_for(options.addr_prot)
    trio.run(build_daemon, fabric)
    problems = list(map(str, config.problems))
    if fabric.problem and fabric.devices():
        if not os.environ.get(_SERVES_NO_PORT):
            raise ServiceError(fabric.problem)
        problems.append(f"every request will be declined: {fabric.problem}")
    _save_hosts(config)
    port = None if options.server_mode == "unix" else options.server_port
    result = DryRunResult(__version__, problems, port, options.metrics_listen)
    return json.dumps(attrs.asdict(result))


def _save_hosts(config: Config) -> None:
    """Leave the parsed hosts file for the restart, where clients would wait for its parsing."""
    path, fd = config.options.addr_data_file, os.environ.get(_HOSTS_FD, "")
    if fd.isdecimal() and not any(problem.file == path for problem in config.problems):
        with open(int(fd), "wb") as file:
            marshal.dump({path: config.hosts}, file)


def load_saved_hosts(descriptors: list[int]) -> KnownHosts:
    """The hosts that the dry run saved, or none if they are incomplete."""
    for fd in descriptors:
        with suppress(EOFError, TypeError, ValueError):
            return dict(marshal.loads(read_and_close(fd)))
    return {}


async def try_installed_program(launch: Launch, hosts_fd: int, serves_ports: bool) -> DryRunResult:
    """Raises `ServiceError` with the reason why it would not serve."""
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
            env={
                **os.environ,
                _HOSTS_FD: str(hosts_fd),
                _SERVES_NO_PORT: "" if serves_ports else "1",
            },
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
        raise ServiceError(f"{command[0]} would not serve: {reason}")
    try:
        said = json.loads(output.splitlines()[-1])
        return DryRunResult(*(said[field.name] for field in attrs.fields(DryRunResult)))
    except (LookupError, TypeError, ValueError):
        raise ServiceError(f"{command[0]} is not an ibacm that can take over clients") from None

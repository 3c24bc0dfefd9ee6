"""Read everything that the daemon needs before it knows its ports."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import attrs

from .addresses import AddressLine, read_addresses
from .hosts import read_hosts
from .lines import ConfigError, Problem, Report, read_chunks
from .options import Options, read_options
from .routes import MAX_ROUTE_FILE_SIZE

_Content = TypeVar("_Content")


@attrs.frozen
class Config:
    """`addresses` is None if there is no address file. `files` are those that were read."""

    options: Options = attrs.Factory(Options)
    addresses: tuple[AddressLine, ...] | None = None
    hosts: dict[bytes, bytes] = attrs.Factory(dict)  # `Address.key` -> packed GID
    problems: tuple[Problem, ...] = ()
    files: tuple[str, ...] = ()


def load_config(
    options_path: str,
    address_path: str,
    *,
    strict: bool = False,
    required: Collection[str] = (),
    running: Options | None = None,
    known_hosts: Mapping[str, dict[bytes, bytes]] | None = None,
) -> Config:
    """A file that cannot be read is a problem, or with `strict` a `ConfigError`.

    The options and address files may be absent unless they are `required`. A reload requires
    the `files` of the running configuration, so that losing one does not bring the defaults back.
    `known_hosts` has the contents of hosts files that need not be read again.
    """
    problems: list[Problem] = []
    files: list[str] = []

    def read(path: str, reader: Callable[[Report], _Content], optional: bool) -> _Content | None:
        report = Report(path)
        try:
            found = reader(report)
        except ConfigError as error:
            if not (error.missing and optional and path not in required):
                if strict:
                    raise
                problems.append(error.problem)
            return None
        problems.extend(report.problems)
        files.append(path)
        return found

    options = read(options_path, lambda report: read_options(report, running), optional=True)
    options = options or Options()
    problems += [
        Problem(options_path, 0, reason)
        for name in ("log_file", "lock_file")
        if (reason := why_unwritable(options, name))
    ]
    allow_ips = options.support_ips_in_addr_cfg
    addresses = read(address_path, lambda report: read_addresses(report, allow_ips), optional=True)
    hosts = None
    if options.addr_preload == "acm_hosts":
        known = (known_hosts or {}).get(options.addr_data_file)
        hosts = read(options.addr_data_file, lambda file: known or read_hosts(file), optional=False)
    if strict and options.route_preload != "none":
        # Each port reads its own block later; here it is enough that the file can be read.
        next(read_chunks(options.route_data_file, MAX_ROUTE_FILE_SIZE), None)
    return Config(options, addresses, hosts or {}, tuple(problems), tuple(files))


def why_unwritable(options: Options, name: str) -> str | None:
    path = getattr(options, name)
    if _lacks_folder(path):
        return f"the folder of {options.line(name)} does not exist"
    return (
        f"{options.line(name)} is a folder" if os.path.isabs(path) and os.path.isdir(path) else None
    )


def _lacks_folder(path: str) -> bool:
    try:
        os.stat(os.path.join(os.path.dirname(path), "."))
    except OSError as error:
        return not isinstance(error, PermissionError)  # `acme check` may see less than the daemon
    return False

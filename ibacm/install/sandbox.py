"""Finds the files that the service's sandbox would hide from the daemon or make read-only."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import ibacm
from ibacm.config.lines import ConfigError, Report
from ibacm.config.options import OPTIONS_FILE, Options, read_options

from .units import Programs

_HIDDEN = ("/home", "/root", "/run/user")  # by ProtectHome=
_READ_ONLY = ("/usr", "/etc", "/boot")  # by ProtectSystem=full


def hidden_programs(programs: Programs, root: Path = Path("/")) -> list[Path]:
    """The programs, the interpreter and the library, where they are in a home folder."""
    needed = programs.ibacm, programs.acme, Path(sys.executable), Path(ibacm.__file__).parent
    paths = (on_node(path, root) for link in needed for path in (link, link.resolve()))
    return [path for path in paths if _is_in(path, _HIDDEN)]


def on_node(path: Path, root: Path) -> Path:
    """The name that a file will have once the image at `root` has booted."""
    real = path.parent.resolve() / path.name
    return "/" / real.relative_to(root) if root != Path("/") and root in real.parents else path


def files_out_of_reach(root: Path, arguments: str) -> Iterator[str]:
    """A line for each of the site's files that a daemon with these arguments could not use."""
    named = dict(re.findall(r"""(?:^|\s)(-[AO])\s*["']?([^\s"']+)""", arguments))
    try:
        options = read_options(Report(f"{root}/{named.get('-O', OPTIONS_FILE)}"))
    except ConfigError:
        options = Options()
    written = [options.log_file, options.lock_file]
    read = list(named.values())
    if options.addr_preload != "none":
        read.append(options.addr_data_file)
    if options.route_preload != "none":
        read.append(options.route_data_file)
    for path in *read, *written:
        if _is_in(Path(path), _HIDDEN):
            yield f"ProtectHome= hides {path}"
        elif path in written and _is_in(Path(path), _READ_ONLY):
            yield f"ProtectSystem= forbids writing {path}"


def _is_in(path: Path, folders: tuple[str, ...]) -> bool:
    return any(map(path.is_relative_to, folders))

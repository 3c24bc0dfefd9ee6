"""What the service's sandbox would keep from the daemon."""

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


def hidden_programs(programs: Programs) -> list[Path]:
    """Of all that the daemon needs to start, what lies in a home folder."""
    needed = programs.ibacm, programs.acme, Path(sys.executable), Path(ibacm.__file__).parent
    return [path for link in needed for path in (link, link.resolve()) if _is_in(path, _HIDDEN)]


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

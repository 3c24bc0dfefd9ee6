"""Reads a node's systemd units, and makes ours: whole units, or a drop-in for the node's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from .exec_start import CarriedOver, daemon_arguments

SERVICE = "ibacm.service"
# The first line of each file that a later run may replace.
MARK = "Written by `ibacm --install-files`"
# Drop-ins apply in the order of their names, and ours must follow a site's override.conf.
DROP_IN = "zz-python-ibacm.conf"
# This one empties the list of sockets, so it must precede the site's.
SOCKET_DROP_IN = "00-python-ibacm.conf"

_FOLDERS = (  # in systemd's order of precedence
    "etc/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
)
_SITE_COMMANDS = {"ExecCondition", "ExecStartPre", "ExecStartPost", "ExecStop", "ExecStopPost"}
_DROP_IN_HEADER = f"""\
# {MARK}, which may replace it.
# To go back to the C daemon, delete this file and run `systemctl daemon-reload`.

"""


@attrs.frozen
class Programs:
    ibacm: Path
    acme: Path


def is_ours(path: Path) -> bool:
    """Whether an earlier run wrote this file, so that it may be replaced."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)


def existing_unit(root: Path, name: str) -> Path | None:
    """The distribution's or the site's own unit of this name."""
    candidates = (root / folder / name for folder in _FOLDERS)
    return next((path for path in candidates if path.is_file() and not is_ours(path)), None)


def site_drop_ins(root: Path) -> list[Path]:
    """The service's drop-ins other than ours, in the order that systemd applies them."""
    by_name = {
        path.name: path
        for folder in reversed(_FOLDERS)
        for path in (root / folder / f"{SERVICE}.d").glob("*.conf")
    }
    return [path for name, path in sorted(by_name.items()) if name != DROP_IN and path.is_file()]


def name_programs(template: str, programs: Programs) -> str:
    named = {"ibacm": programs.ibacm, "acme": programs.acme}
    return re.sub(r"(?<==)/usr/local/bin/(\w+)", lambda match: _quote(named[match[1]]), template)


def drop_in(template: str, programs: Programs, existing: list[Path]) -> str:
    """Run our program with the arguments that `existing` give, and add what they leave unset."""
    old = carry_over(existing)
    command = f"{_quote(programs.ibacm, old.prefixes)} {old.arguments}".rstrip()
    lines = ["[Service]", "ExecStart=", f"ExecStart={command}", "ExecReload="]
    # Type must suit the old arguments, so it is never changed.
    taken = {key for key, _ in _settings_in(existing)} - {"ExecReload"} | {"ExecStart", "Type"}
    ours = _settings(name_programs(template, programs))
    lines += [f"{key}={value}" for key, value in ours if key not in taken]
    if taken & _SITE_COMMANDS and not taken & {"User", "PermissionsStartOnly"}:
        # The site's commands stay outside our sandbox, where a modprobe would fail the start.
        lines.append("PermissionsStartOnly=yes")
    return _DROP_IN_HEADER + "".join(f"{line}\n" for line in lines)


def socket_drop_in(unit: Path) -> str | None:
    """Leave the kernel's socket to the daemon: SELinux lets systemd make it only for the C one."""
    sockets = [each for each in _settings_in([unit], "[Socket]") if each[0].startswith("Listen")]
    kept = [f"{key}={value}\n" for key, value in sockets if key != "ListenNetlink"]
    if len(kept) in (0, len(sockets)):
        return None
    return _DROP_IN_HEADER + "[Socket]\nListenNetlink=\n" + "".join(kept)


def set_command(files: list[Path]) -> str | None:
    """The ExecStart that these files leave in force."""
    return dict(_settings_in(files)).get("ExecStart")


def carry_over(files: list[Path]) -> CarriedOver:
    return daemon_arguments(set_command(files) or "")


def _settings_in(files: list[Path], wanted: str = "[Service]") -> Iterator[tuple[str, str]]:
    for path in files:
        yield from _settings(path.read_text(encoding="utf-8-sig", errors="surrogateescape"), wanted)


def _settings(text: str, wanted: str = "[Service]") -> Iterator[tuple[str, str]]:
    section = ""
    # A comment may stand within a continued line, and cannot itself be continued.
    text = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)
    for line in map(str.strip, text.replace("\\\n", " ").split("\n")):
        if line.startswith("["):
            section = line
        elif section == wanted and "=" in line:
            key, _, value = line.partition("=")
            yield key.strip(), value.strip()


def _quote(program: Path, prefixes: str = "") -> str:
    text = prefixes + str(program).replace("%", "%%")
    return f'"{text}"' if " " in text else text

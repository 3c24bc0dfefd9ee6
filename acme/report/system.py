"""What the operating system says: versions, adapters, ports and the end of the log."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ibacm import __version__
from ibacm.fabric.links import DEVICES

LOG_LINES = 100

_LOG_BYTES = 64 << 10
_TOOL_TIMEOUT = 10.0
# pyverbs and libibverbs have no version to ask for, so the package manager is asked.
_PACKAGES = "rdma-core", "libibverbs*", "librdmacm*", "python3*-pyverbs", "*ibacm*", "opensm"
_PACKAGE_QUERIES = (
    ["dpkg-query", "-W", "-f", "${db:Status-Status} ${Package} ${Version}\n", *_PACKAGES],
    ["rpm", "-qa", "--qf", "installed %{NAME} %{VERSION}-%{RELEASE}\n", *_PACKAGES],
)
_ADAPTER_FILES = {
    "type": "hca_type",
    "board": "board_id",
    "firmware": "fw_ver",
    "GUID": "node_guid",
}
_PORT_FILES = {
    "link layer": "link_layer",
    "state": "state",
    "physical state": "phys_state",
    "rate": "rate",
    "LID": "lid",
    "LMC": "lid_mask_count",
    "SM's LID": "sm_lid",
    "GID": "gids/0",
}


def _read(path: Path) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="backslashreplace").strip()
    return ""


def _output_of(command: list[str]) -> list[str]:
    """The lines, or none if the program is absent or does not finish."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_TIMEOUT
        )
        return os.fsdecode(done.stdout).splitlines()
    return []


def versions() -> Iterator[str]:
    yield f"acme: {__version__}, in {Path(__file__).parents[1]}"
    yield f"Python: {platform.python_version()}, {sys.executable}"
    yield f"pyverbs: {_pyverbs()}"
    listed = [line.split() for query in _PACKAGE_QUERIES for line in _output_of(query)]
    packages = [" ".join(words[1:]) for words in listed if words[:1] == ["installed"]]
    yield f"packages: {', '.join(packages) or 'none of rdma-core is known to dpkg or rpm'}"
    yield f"kernel: {platform.release()} {platform.machine()}"
    for line in _read(Path("/etc/os-release")).splitlines():
        if line.startswith("PRETTY_NAME="):
            yield "system: " + line.partition("=")[2].strip("\"'")
    for device in sorted(DEVICES.glob("*")):
        yield f"{device.name}: {_describe(device, _ADAPTER_FILES) or 'no firmware version'}"


def _pyverbs() -> str:
    from ibacm.fabric.pyverbs_loader import PyverbsUnavailable, load_pyverbs

    try:
        load_pyverbs()
    except PyverbsUnavailable as error:
        return error.cause
    return f"loads from {os.path.dirname(str(sys.modules['pyverbs.device'].__file__))}"


def _describe(folder: Path, files: dict[str, str]) -> str:
    values = {title: _read(folder / name) for title, name in files.items()}
    return ", ".join(f"{title} {value}" for title, value in values.items() if value)


def ports() -> Iterator[str]:
    folders = sorted(DEVICES.glob("*/ports/*"))
    for folder in folders:
        yield f"{folder.parents[1].name} port {folder.name}: {_describe(folder, _PORT_FILES)}"
        pkeys = {_read(file) for file in folder.glob("pkeys/*")} - {"", "0x0000", "0x8000"}
        yield f"  P_Keys: {', '.join(sorted(pkeys, reverse=True)) or 'none'}"
    if not folders:
        yield f"there is no RDMA device in {DEVICES}"


def end_of_log(log_file: str) -> Iterator[str]:
    """Of the file, and of the journal, which has what the daemon said before it opened the file."""
    # Anything but a regular file, such as a pipe, would lose what is read from it.
    if os.path.isfile(log_file):
        yield f"{log_file}:"
        yield from _last_lines(log_file)
    else:
        yield f"log_file is {log_file}, which is not a file that this user can see"
    journal = ["journalctl", "--quiet", "--no-pager", "-u", "ibacm.service", "-n", str(LOG_LINES)]
    if lines := _output_of(journal):
        yield f"{shlex.join(journal)}:"
        yield from lines


def _last_lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
            lines = file.read(_LOG_BYTES).splitlines()
    except OSError as error:
        return [f"cannot read it: {error.strerror}"]
    whole = lines[1:] if start else lines
    return [line.decode(errors="backslashreplace") for line in whole[-LOG_LINES:]]

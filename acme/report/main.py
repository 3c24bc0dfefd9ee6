"""`acme report`: gather the sections, and print them."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib
import io
import os
import socket
import traceback
from collections.abc import Callable, Iterable, Iterator

import trio

from ibacm.admin.schema import Status
from ibacm.admin.status import changed_options
from ibacm.config.load import load_config
from ibacm.config.options import ADDRESS_FILE, OPTIONS_FILE, Options
from ibacm.fabric.interface import FabricError
from ibacm.fabric.pyverbs_loader import PyverbsUnavailable
from ibacm.fabric.verbs import UmadFabric, VerbsFabric
from libacm.addresses import printable

from .. import subcommands
from ..cli import SUBCOMMANDS
from ..commands.status import describe_audits
from ..control import Control, Failure
from ..doctor.endpoints import option
from ..terminal import Parser, print_json
from . import system
from .probes import TABLE_SAMPLE, probe_all

NOTICE = (
    "This report holds host names and addresses, and the names of users and their programs."
    " Read it before you send it."
)

_TIMEOUT = 10.0  # several sections ask the daemon, and each waits this long for a stuck one

_HELP = subcommands.described(
    "Print one text to attach to a bug report, whether or not the daemon runs: versions, ports,"
    " options, status, doctor, usage, audits and the end of the log. As root it also tries the"
    " hardware: each active port asks the SA over verbs and over umad, and sends a multicast to"
    " itself. The text holds host names and addresses.",
    ["0  the report was printed, whatever it says"],
    ["sudo acme report > report.txt", "sudo acme report --table > report.txt"],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme report", **_HELP))
    parser.add_argument(
        "--table",
        action="store_true",
        help=f"also fetch one route table, and compare it with {TABLE_SAMPLE} single queries;"
        " do not do that on many nodes at once",
    )
    return subcommands.run(subcommands.parse(parser, argv, _TIMEOUT), _report)


def _report(control: Control, arguments: argparse.Namespace) -> int:
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    title = printable(f"ibacm report of {socket.gethostname()}, {now}, by user {os.geteuid()}")
    sections = _Report(control, arguments.table).sections()
    if arguments.json:
        print_json({"notice": NOTICE, "title": title, "sections": dict(sections)})
        return 0
    print(title, NOTICE, sep="\n", flush=True)
    for name, lines in sections:
        print(f"\n== {name} ==", *lines, sep="\n", flush=True)
    return 0


class _Report:
    def __init__(self, control: Control, with_table: bool) -> None:
        self._control = control
        self._with_table = with_table
        self._status: Status | None = None
        self._absence = ""  # why there is no status

    def sections(self) -> Iterator[tuple[str, list[str]]]:
        """Each as soon as it is ready. The doctor's own queries come after the daemon's figures."""
        try:
            self._status = self._control.status()
        except Failure as failure:
            self._absence = str(failure)
        sections: dict[str, Callable[[], Iterable[str]]] = {
            "Versions": self._versions,
            "Ports": lambda: self._of_this_machine(system.ports),
            "Options": self._options,
            "Status": lambda: self._of_the_daemon("status"),
            "Usage": lambda: self._of_the_daemon("usage"),
            "Audits": self._audits,
            "Doctor": lambda: self._output_of("doctor", *self._daemon_flags()),
            "SM and hardware probes": lambda: self._of_this_machine(self._probes),
            "End of the log": lambda: self._of_this_machine(self._log),
        }
        for name, section in sections.items():
            lines: list[str] = []
            try:
                lines.extend(section())
            except Exception:  # the report is for when things are broken, so it must go on
                lines += traceback.format_exc().splitlines()
            yield name, [*map(printable, lines)]

    def _of_this_machine(self, section: Callable[[], Iterable[str]]) -> Iterable[str]:
        return ["left out, as the daemon is simulated"] if self._control.is_simulated else section()

    def _of_the_daemon(self, subcommand: str) -> list[str]:
        return (
            self._output_of(subcommand, *self._daemon_flags()) if self._status else [self._absence]
        )

    def _daemon_flags(self) -> list[str]:
        service = self._control.service
        return [f"--timeout={self._control.timeout}", *([f"-S{service}"] if service else [])]

    def _output_of(self, subcommand: str, *argv: str) -> list[str]:
        module = importlib.import_module(f"..{SUBCOMMANDS[subcommand].module}", __package__)
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            module.main(list(argv))
        return output.getvalue().splitlines()

    def _versions(self) -> Iterator[str]:
        yield f"running daemon: {self._status.version if self._status else self._absence}"
        yield from system.versions()

    def _options(self) -> Iterator[str]:
        if self._status:
            yield f"in force: {', '.join(self._status.options) or 'the defaults'}"
        if not self._control.is_simulated:
            in_file = changed_options(self._file_options(), Options())
            yield f"in {OPTIONS_FILE}: {', '.join(in_file) or 'the defaults'}"
            yield from self._output_of("check")

    def _file_options(self) -> Options:
        return load_config(OPTIONS_FILE, ADDRESS_FILE).options

    def _audits(self) -> Iterator[str]:
        if not self._status:
            yield self._absence
            return
        for endpoint in self._status.endpoints:
            counts = endpoint.audits
            yield f"{endpoint.name}: {describe_audits(counts) if counts else 'it makes none'}"

    def _probes(self) -> Iterator[str]:
        if os.geteuid():
            yield "left out, as they need root"
            return
        try:
            try:
                fabric: UmadFabric = VerbsFabric()
            except PyverbsUnavailable:
                fabric = UmadFabric()
            findings = trio.run(probe_all, fabric, self._file_options(), self._with_table)
        except FabricError as error:
            yield str(error)
            return
        for each in findings:
            verdict = "FAILED" if each.is_broken else each.verdict
            yield f"{each.here}  {verdict:<8} {each.check}: {each.detail}"
        if not findings:
            yield "there is no active InfiniBand port"

    def _log(self) -> Iterator[str]:
        status = self._status
        return system.end_of_log(
            option(status, "log_file") if status else self._file_options().log_file
        )

"""The `ibacm` program. Each mode imports only what it needs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from . import __version__
from .service import process
from .service.errors import ServiceError
from .service.process import Launch
from .service.start import start

_DEFAULT_PORT = 6125


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        _complain(message)
        self.exit(1)  # as the C daemon


def _complain(message: object) -> None:
    from libacm.addresses import printable

    print(f"ibacm: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        if arguments.install_files is not None:
            from .install.files import install_files

            install_files(arguments.install_files)
            return 0

        process.exit_on_stop_signals()
        process.raise_limits()
        if arguments.simulate:
            from .simulate.simulation import simulate

            return simulate(
                arguments.simulate, arguments.port or _DEFAULT_PORT, arguments.rails or [1]
            )

        launch = Launch.of(arguments.options, arguments.addresses, arguments.systemd)
        if arguments.dry_run:
            from .service.dry_run import dry_run

            print(dry_run(launch))
            return 0

        start(launch, arguments.foreground)
        return 0
    except ServiceError as error:
        _complain(error)
        return 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="ibacm",
        description="Resolve names, IPs, LIDs and GIDs to InfiniBand paths, and cache them.",
        epilog="With no InfiniBand at hand, try: ibacm --simulate 3",
    )
    add = parser.add_argument
    add("-D", dest="detach", action="store_true", help="detach once serving (the default)")
    add("-P", dest="foreground", action="store_true", help="stay in the foreground")
    add("-A", dest="addresses", metavar="addr_file", help="default: /etc/rdma/ibacm_addr.cfg")
    add("-O", dest="options", metavar="opts_file", help="default: /etc/rdma/ibacm_opts.cfg")
    add("--version", action="version", version=f"ibacm {__version__}")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode(
        "--systemd",
        action="store_true",
        help="stay in the foreground, take sockets from systemd and tell it when serving",
    )
    add_mode(
        "--dry-run",
        action="store_true",
        help="load the program and read its files, disturb no running daemon, and exit",
    )
    add_mode(
        "--install-files",
        metavar="ROOT",
        help="put systemd units, sample configuration and man pages under ROOT, usually /",
    )
    add_mode(
        "--simulate",
        metavar="N",
        type=_from_one_to(0xBFFF),
        help="serve a made-up subnet of N hosts; needs neither root nor an adapter",
    )
    add(
        "--port",
        metavar="P",
        type=_from_one_to(65535),
        help=f"the TCP port of the simulated hosts (default: {_DEFAULT_PORT})",
    )
    add(
        "--rails",
        metavar="R[,R...]",
        type=lambda text: [_from_one_to(255)(word) for word in text.split(",")],
        help="how many adapters each simulated host has on each subnet, such as 8,1 (default: 1)",
    )
    arguments = parser.parse_args(argv)
    if arguments.rails and not arguments.simulate:
        parser.error("--rails goes with --simulate")
    if arguments.port and not arguments.simulate:
        parser.error("--port goes with --simulate; a real daemon has the option server_port")
    is_daemon = not arguments.simulate and arguments.install_files is None
    if not is_daemon and (arguments.options or arguments.addresses or arguments.detach):
        parser.error("-A, -O and -D go with neither --simulate nor --install-files")
    if "" in (arguments.options, arguments.addresses, arguments.install_files):
        parser.error("a path cannot be empty")
    return arguments


def _from_one_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"expected a number from 1 to {most}, not {text!r}")
        return int(text)

    return parse

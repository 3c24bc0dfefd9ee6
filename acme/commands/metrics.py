"""`acme metrics`: what `metrics_listen` serves, for node_exporter's textfile collector."""

from __future__ import annotations

import argparse
import sys

from ibacm.admin.metrics import exposition, metrics_of
from ibacm.admin.schema import Status

from .. import subcommands
from ..control import Control, NotRunning, Stuck
from ..terminal import Parser, print_json

_HELP = subcommands.described(
    "Print the daemon's metrics in Prometheus's text format, or only `ibacm_up 0` if it is down.",
    ["0  the daemon answers", subcommands.NO_DAEMON],
    [
        "acme metrics | grep ibacm_cache_entries",
        "acme metrics > ibacm.new; mv ibacm.new ibacm.prom    # for node_exporter",
    ],
)


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme metrics", **_HELP))
    return subcommands.run(subcommands.parse(parser, argv), _show)


def _show(control: Control, arguments: argparse.Namespace) -> int:
    if arguments.json:
        samples = [
            {"name": sample.name, "labels": sample.labels, "value": float(sample.value)}
            for family in metrics_of(control.status())
            for sample in family.samples
        ]
        print_json(samples)
        return 0
    try:
        _write(control.status())
    except (NotRunning, Stuck):
        _write(None)  # or the collector would go on serving the last figures
        raise
    return 0


def _write(status: Status | None) -> None:
    sys.stdout.write(exposition(metrics_of(status)).decode())

"""Build and run `acmload.c`, the closed-loop load generator."""

import json
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("acmload.c")
PROGRAM = SOURCE.parents[1] / "build/acmload"


def build():
    """The program's path."""
    if not PROGRAM.exists() or PROGRAM.stat().st_mtime < SOURCE.stat().st_mtime:
        PROGRAM.parent.mkdir(exist_ok=True)
        fresh = PROGRAM.with_suffix(f".{os.getpid()}")  # several tests may build at once
        subprocess.run(["cc", "-O2", "-o", fresh, SOURCE], check=True)
        fresh.replace(PROGRAM)
    return str(PROGRAM)


def load_command(
    service, clients, seconds, *destinations, source=None, reconnect=False, to_all=False, once=False
):
    options = ["-s", source] * bool(source) + ["-r"] * reconnect + ["-a"] * to_all + ["-1"] * once
    return [build(), *options, *map(str, (service, clients, seconds, *destinations))]


def run_load(service, clients, seconds, *destinations, **options):
    """The generator's report: `per_second`, `answered`, `failed`, `dropped_clients` and more."""
    command = load_command(service, clients, seconds, *destinations, **options)
    result = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds + 60, check=False)
    return json.loads(result.stdout)

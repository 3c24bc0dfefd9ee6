"""Build and drive `job.c`, a real librdmacm program that stays connected."""

import os
import select
import subprocess
from pathlib import Path

TESTS = Path(__file__).resolve().parent
PATIENCE = 120


def build():
    """The path of the program."""
    source, built = TESTS / "job.c", TESTS.parent / "build/job"
    if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
        built.parent.mkdir(exist_ok=True)
        fresh = built.with_suffix(f".{os.getpid()}")  # several tests may build at once
        subprocess.run(["cc", "-o", fresh, source, "-lrdmacm"], check=True)
        fresh.replace(built)
    return str(built)


class Job:
    """A context manager. `popen` starts a program, as on a host of the lab."""

    def __init__(self, popen=subprocess.Popen):
        self.process = popen(build(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()

    def send(self, ip):
        self.process.stdin.write(f"{ip}\n".encode())

    def receive(self):
        """The DLID, 0 for no route, or minus the signal that killed the job."""
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the job hangs"
        line = self.process.stdout.readline()
        return int(line) if line else self.process.wait()

    def ask(self, ip):
        self.send(ip)
        return self.receive()

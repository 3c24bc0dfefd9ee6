"""The commands that start each daemon to be compared."""

import functools
import re
import shutil
import subprocess
import sys

from tests.lab_driver import OUR_IBACM, PROJECT

from .daemons import require

RELEASE = "a085791"  # version 0.2.0, which kept a reply for each request
COMPILED_LOOP = "env", "IBACM_HIT_LOOP=", OUR_IBACM
PYTHON_LOOP = "env", "IBACM_HIT_LOOP=python", OUR_IBACM

# What counts a hit for its caller, or finds out who has connected, and what replaces it.
_COUNTING = [
    ("hit_loop.py", r"self\._caller_hits\[.*", "pass"),
    ("hit_loop.py", r"(?s)    sock = _socket\.socket\(.*", "    os.set_blocking(fd, False)\n"
     '    return fd, b""\n'),
    ("_hit_loop.c", r"count_in\(view->caller_hits.*", "true;"),
    ("_hit_loop.c", r"if \(getsockopt\(.*", "if (0) {"),
    ("accept.py", r"slots\.get\(credentials\)", "0"),
]  # fmt: skip


def _in_tree(folder, loop=""):
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return "env", "-C", str(folder), f"IBACM_HIT_LOOP={loop}", sys.executable, "-m", "ibacm"


@functools.cache
def released():
    folder = PROJECT / "build" / RELEASE
    if not folder.exists():
        command = "git", "-c", f"safe.directory={PROJECT}", "archive", RELEASE, "ibacm", "libacm"
        archive = subprocess.run(command, cwd=PROJECT, capture_output=True)
        require(not archive.returncode, f"git's history lacks {RELEASE}: {archive.stderr.decode()}")
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return _in_tree(folder)


def without_counting(folder):
    """A copy of our daemon that does not count callers: with the compiled loop, and Python's."""
    for package in "ibacm", "etc":
        shutil.copytree(PROJECT / package, folder / package)
    for name, pattern, replacement in _COUNTING:
        file = folder / "ibacm/serve" / name
        text, count = re.subn(pattern, replacement, file.read_text())
        require(count == 1, f"{name} has changed, and has {count} of {pattern}")
        file.write_text(text)
    output = folder / "ibacm/serve/_hit_loop.abi3.so"
    subprocess.run([sys.executable, folder / "etc/build_hit_loop.py", output, "-w"], check=True)
    return _in_tree(folder), _in_tree(folder, "python")

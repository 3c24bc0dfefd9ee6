"""`ibacm --install-files`. It writes under etc and usr/local, and replaces only its own files."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path

import attrs

from ibacm.config.options import Options
from libacm.addresses import printable

from ..service.errors import ServiceError, trying_to
from . import sandbox, units
from .exec_start import CarriedOver
from .shipped import SHIPPED, samples, shipped_text
from .units import Programs

_UNIT_FOLDER = "usr/local/lib/systemd/system"
_SAMPLE_FOLDER = "usr/local/share/ibacm"
_MAN_FOLDER = "usr/local/share/man"


def install_files(root: str, programs: Programs | None = None) -> None:
    """Print each change. Raises `ServiceError`."""
    programs = programs or _installed_programs()
    with trying_to(f"install under {root}"):
        top = Path(root).resolve()
        on_node = Programs(*(sandbox.on_node(path, top) for path in attrs.astuple(programs)))
        installer = _Installer(top)
        installer.put_units(on_node)
        installer.put_configuration()
        installer.put_documents()
    # Printed last, so that a closed pipe cannot leave the work half done.
    print(*map(printable, installer.changes or ["nothing to change"]), sep="\n")
    if installer.carried.left_out:
        _warn(
            f"the service will run `ibacm {installer.carried.arguments}`, without this part of "
            f"its old ExecStart: {installer.carried.left_out}; if it matters, put the daemon's "
            "arguments in a plain ExecStart with `systemctl edit ibacm`, and run this again"
        )
    for path in sandbox.hidden_programs(programs, top)[:1]:
        _warn(
            f"the service will not start, since ProtectHome= hides {path}; "
            "install ibacm elsewhere, such as in /opt/ibacm, and run this again"
        )
    if on_node != programs and os.fsencode(programs.ibacm.parent) in programs.ibacm.read_bytes():
        _warn(
            f"the service will not start, since {on_node.ibacm} names its Python by this host's "
            "path; make the environment in a chroot of the image, or install the deb or rpm there"
        )
    for problem in sandbox.files_out_of_reach(top, installer.carried.arguments):
        _warn(f"{problem}; move it, or relax that setting with `systemctl edit ibacm`")
    if installer.changes:
        print("Next: systemctl daemon-reload && systemctl restart ibacm.service")
        print("If it runs the C daemon or 0.1.0, drain the node first: connected jobs would die")


def _warn(text: str) -> None:
    print(f"ibacm: warning: {printable(text)}", file=sys.stderr)


class _Installer:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.changes: list[str] = []
        self.carried = CarriedOver("", "")

    def put_units(self, programs: Programs) -> None:
        template = shipped_text(f"systemd/{units.SERVICE}")
        socket = self._put_unit("ibacm.socket", shipped_text("systemd/ibacm.socket"))
        drop_in = f"etc/systemd/system/ibacm.socket.d/{units.SOCKET_DROP_IN}"
        if text := units.socket_drop_in(socket):
            self._put(drop_in, text)
        else:
            self._remove(drop_in)
        service = self._put_unit(units.SERVICE, units.name_programs(template, programs))
        overrides = units.site_drop_ins(self._root)
        self.carried = units.carry_over([service, *overrides])
        drop_in = f"etc/systemd/system/{units.SERVICE}.d/{units.DROP_IN}"
        if not units.is_ours(service) or units.set_command(overrides):
            self._put(drop_in, units.drop_in(template, programs, [service, *overrides]))
        else:
            self._remove(drop_in)

    def _put_unit(self, name: str, text: str) -> Path:
        """Write the unit unless the distribution or the site has one. Return the one in force."""
        ours = f"{_UNIT_FOLDER}/{name}"
        if existing := units.existing_unit(self._root, name):
            self._remove(ours)  # an earlier copy of ours would hide it
            return existing
        self._put(ours, text)
        return self._root / ours

    def put_configuration(self) -> None:
        # No address file: an empty one would take away the default names.
        self._put("etc/rdma/ibacm_opts.cfg", shipped_text("rdma/ibacm_opts.cfg"))
        # logrotate fails on a log that two of its files name.
        log = Options().log_file.encode()
        rules = (self._root / "etc/logrotate.d").glob("*")
        if not any(rule.is_file() and log in rule.read_bytes() for rule in rules):
            self._put("etc/logrotate.d/ibacm", shipped_text("logrotate/ibacm"))

    def put_documents(self) -> None:
        for page in sorted((SHIPPED / "man").iterdir()):
            self._put(f"{_MAN_FOLDER}/man{page.suffix[1:]}/{page.name}", shipped_text(page))
        for sample in samples():
            self._put(f"{_SAMPLE_FOLDER}/{sample.name}", shipped_text(sample))

    def _put(self, name: str, text: str) -> None:
        path = self._within_root(name)
        with trying_to(f"write {path}"):
            content = text.encode(errors="surrogateescape")
            if not os.path.lexists(path) or (units.is_ours(path) and path.read_bytes() != content):
                _write(path, content)
                self.changes.append(f"wrote   {path}")

    def _remove(self, name: str) -> None:
        if units.is_ours(path := self._within_root(name)):
            path.unlink()
            self.changes.append(f"removed {path}")

    def _within_root(self, name: str) -> Path:
        path = self._root / name
        if not path.parent.resolve().is_relative_to(self._root):
            raise ServiceError(f"cannot write {path}: a link leads out of {self._root}")
        return path


def _write(path: Path, content: bytes) -> None:
    """Write atomically, and readable by all whatever the umask."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            file.write(content)
        temporary.replace(path)
    finally:
        os.umask(umask)
        if os.path.lexists(temporary):
            temporary.unlink()


def _installed_programs() -> Programs:
    """The scripts beside the one that is running, or for `python -m ibacm` the environment's."""
    if SHIPPED.parents[1].name == "ibacm-python":
        raise ServiceError("the package ibacm-python has installed these files already")
    running = Path(os.path.abspath(sys.argv[0]))
    for folder in running.parent, running.resolve().parent, Path(sysconfig.get_path("scripts")):
        programs = Programs(folder / "ibacm", folder / "acme")
        if programs.ibacm.is_file() and programs.acme.is_file():
            if not str(folder).isprintable() or set(str(folder)) & set("\"'\\"):
                raise ServiceError(f"systemd cannot run a program in {str(folder)!r}; move it")
            return programs
    raise ServiceError("cannot find the programs ibacm and acme; install the package with pip")

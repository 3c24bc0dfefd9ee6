"""`ibacm --install-files`: only under etc and usr/local, and over nobody else's file."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path

import ibacm.etc
from ibacm.config.options import Options

from . import units
from .errors import ServiceError, trying_to
from .units import Programs

SHIPPED = Path(ibacm.etc.__file__).parent

_UNIT_FOLDER = "usr/local/lib/systemd/system"
_SAMPLE_FOLDER = "usr/local/share/ibacm"
_MAN_FOLDER = "usr/local/share/man"
_HIDDEN_FOLDERS = ("/home", "/root", "/run/user")  # by ProtectHome=


def install_files(root: str, programs: Programs | None = None) -> None:
    """Print what becomes of each file. Raises `ServiceError`."""
    programs = programs or _installed_programs()
    with trying_to(f"install under {root}"):
        installer = _Installer(Path(root).resolve())
        installer.put_units(programs)
        installer.put_configuration()
        installer.put_documents()
    for path in hidden_by_sandbox(programs)[:1]:
        _warn(
            f"the service will not start: ProtectHome= hides {path}. "
            "Install ibacm elsewhere, such as in /opt/ibacm, and run this again"
        )
    print("Next, on a drained node: systemctl daemon-reload && systemctl restart ibacm.service")


def hidden_by_sandbox(programs: Programs) -> list[Path]:
    """Of all that the daemon needs to start, what lies in a home folder."""
    needed = programs.ibacm, programs.acme, Path(sys.executable), Path(ibacm.__file__).parent
    return [
        path
        for link in needed
        for path in (link, link.resolve())
        if any(map(path.is_relative_to, _HIDDEN_FOLDERS))
    ]


class _Installer:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put_units(self, programs: Programs) -> None:
        template = _shipped(f"systemd/{units.SERVICE}")
        service = units.existing_unit(self._root, units.SERVICE)
        if not service:
            self._put(f"{_UNIT_FOLDER}/{units.SERVICE}", units.service_unit(template, programs))
        if not units.existing_unit(self._root, "ibacm.socket"):
            self._put(f"{_UNIT_FOLDER}/ibacm.socket", _shipped("systemd/ibacm.socket"))
        if service:
            existing = [service, *units.site_drop_ins(self._root)]
            self._put(
                f"etc/systemd/system/{units.SERVICE}.d/{units.DROP_IN}",
                units.drop_in(template, programs, existing),
            )

    def put_configuration(self) -> None:
        # No address file: an empty one would take away the default names.
        self._put("etc/rdma/ibacm_opts.cfg", _shipped("rdma/ibacm_opts.cfg"))
        # logrotate fails on a log that two of its files name.
        log = Options().log_file.encode()
        for path in sorted((self._root / "etc/logrotate.d").glob("*")):
            if path.is_file() and log in path.read_bytes():
                print(f"kept   {path}")
                return
        self._put("etc/logrotate.d/ibacm", _shipped("logrotate/ibacm"))

    def put_documents(self) -> None:
        for page in sorted((SHIPPED / "man").iterdir()):
            self._put(f"{_MAN_FOLDER}/man{page.suffix[1:]}/{page.name}", _shipped(page))
        samples = [*SHIPPED.glob("rdma/*"), *SHIPPED.glob("*/*.conf"), *SHIPPED.glob("**/*.yml")]
        for sample in sorted(samples):
            self._put(f"{_SAMPLE_FOLDER}/{sample.name}", _shipped(sample))

    def _put(self, name: str, text: str) -> None:
        path = self._root / name
        with trying_to(f"write {path}"):
            if not path.parent.resolve().is_relative_to(self._root):
                raise ServiceError(f"cannot write {path}: a link leads out of {self._root}")
            if os.path.lexists(path) and not units.is_ours(path):
                print(f"kept   {path}")
                return
            _write(path, text)
        print(f"wrote  {path}")


def _write(path: Path, text: str) -> None:
    """Whole or not at all, and readable by all whatever the umask."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        temporary.replace(path)
    finally:
        os.umask(umask)
        if os.path.lexists(temporary):
            temporary.unlink()


def _shipped(name: str | Path) -> str:
    return (SHIPPED / name).read_text(encoding="utf-8")


def _installed_programs() -> Programs:
    """The scripts beside the one that is running, or for `python -m ibacm` the environment's."""
    running = Path(os.path.abspath(sys.argv[0]))
    for folder in running.parent, running.resolve().parent, Path(sysconfig.get_path("scripts")):
        programs = Programs(folder / "ibacm", folder / "acme")
        if programs.ibacm.is_file() and programs.acme.is_file():
            if not str(folder).isprintable() or set(str(folder)) & set("\"'\\"):
                raise ServiceError(f"systemd cannot run a program in {str(folder)!r}; move it")
            return programs
    raise ServiceError("cannot find the programs ibacm and acme; install the package with pip")


def _warn(message: str) -> None:
    print(f"ibacm: warning: {message}", file=sys.stderr)

"""The files of the deb and the rpm, laid out as on a node."""

from __future__ import annotations

import functools
import gzip
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import completion

from ibacm.install import units
from ibacm.install.shipped import SHIPPED, samples, shipped_text

HERE = Path(__file__).resolve().parent
NAME = "ibacm-python"
LIBRARY = f"/usr/lib/{NAME}"
UNITS = "/usr/lib/systemd/system"
SAMPLES = "/usr/share/ibacm"
DOCUMENTS = f"/usr/share/doc/{NAME}"
PROGRAMS = {
    f"{LIBRARY}/sbin/ibacm": "ibacm.cli",
    "/usr/bin/acme": "ib_acme.cli",
    "/usr/bin/ib_acme": "ib_acme.cli",
    f"{LIBRARY}/byte-compile": "byte_compile",
}
_COPYRIGHT = f"""\
No licence has been chosen for ibacm itself.

The package carries these libraries unchanged, but for their tests and programs.
Their licences are in {DOCUMENTS}/licenses.

"""


def fill(template: str, **values: object) -> str:
    """The template with each @name@ replaced."""
    text = (HERE / template).read_text(encoding="utf-8")
    for name, value in {**values, "name": NAME, "library": LIBRARY, "units": UNITS}.items():
        text = text.replace(f"@{name}@", str(value))
    return text


def pip(*arguments: str | Path) -> None:
    # A variable, since pip before 22.1 refuses the option.
    environment = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}
    subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", *arguments], check=True, env=environment
    )


def bundled(root: Path) -> dict[str, metadata.Distribution]:
    found = metadata.distributions(path=[f"{root}{LIBRARY}"])
    by_name = {each.metadata["Name"]: each for each in found}
    return {name: by_name[name] for name in sorted(by_name) if name != "ibacm"}


def put_file(root: Path, name: str, content: str | bytes, mode: int = 0o644) -> None:
    path = Path(f"{root}{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    path.chmod(mode)


def lay_out(root: Path, wheel: Path) -> None:
    put = functools.partial(put_file, root)
    _install_library(Path(f"{root}{LIBRARY}"), wheel)
    put(f"{LIBRARY}/byte_compile.py", fill("byte_compile.py"))
    for program, module in PROGRAMS.items():
        put(program, fill("launcher.in", module=module), 0o755)
    # SELinux would confine a plain file of this name as the C daemon, without CAP_NET_ADMIN or TCP.
    (root / "usr/sbin").mkdir()
    (root / "usr/sbin/ibacm").symlink_to(f"../lib/{NAME}/sbin/ibacm")
    for program, script in completion.scripts().items():
        put(f"/usr/share/bash-completion/completions/{program}", script)

    programs = units.Programs(Path("/usr/sbin/ibacm"), Path("/usr/bin/acme"))
    for unit in "ibacm.service", "ibacm.socket":
        for folder in UNITS, SAMPLES:  # deb/postinst says why twice
            put(f"{folder}/{unit}", units.name_programs(_unmarked(f"systemd/{unit}"), programs))
    for page in (SHIPPED / "man").iterdir():
        put(f"/usr/share/man/man{page.suffix[1:]}/{page.name}.gz", _unmarked(page))
    for sample in samples():
        put(f"{SAMPLES}/{sample.name}", _unmarked(sample))
    put("/etc/needrestart/conf.d/ibacm.conf", fill("needrestart.conf"))

    project = HERE.parents[1]
    for page in project / "README.md", *project.glob("docs/*.md"), *project.glob("docs/*.svg"):
        put(f"{DOCUMENTS}/{page.relative_to(project)}", page.read_bytes())
    libraries = bundled(root)
    listed = "".join(f"  {name} {each.version}\n" for name, each in libraries.items())
    put(f"{DOCUMENTS}/copyright", _COPYRIGHT + listed)
    for name, library in libraries.items():
        if not (licences := _licences(library)):
            sys.exit(f"{name} comes with no licence file, so it cannot be bundled")
        for file in licences:
            put(f"{DOCUMENTS}/licenses/{name}/{file.name}", file.read_binary())


def _install_library(folder: Path, wheel: Path) -> None:
    install = "install", "--no-deps", "--no-compile", "--target"
    portable = "--python-version=3.9", "--platform=any", "--only-binary=:all:"
    pip(*install, folder, *portable, "--require-hashes", "--requirement", HERE / "bundled.txt")
    pip(*install, folder, "--upgrade", wheel)
    for unused in "bin", "etc", "share", "trio/_tests", "trio/_core/_tests", "trio/_tools":
        shutil.rmtree(folder / unused, ignore_errors=True)
    for origin in folder.glob("*.dist-info/direct_url.json"):  # a path on the build host
        origin.unlink()
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _licences(library: metadata.Distribution) -> list[metadata.PackagePath]:
    return [
        file
        for file in library.files or ()
        if file.parts[0].endswith(".dist-info")
        and file.name.startswith(("LICEN", "COPYING", "NOTICE"))
    ]


def _unmarked(name: str | Path) -> str:
    """Without the line that lets `ibacm --install-files` replace the file."""
    text = shipped_text(name)
    first, _, rest = text.partition("\n")
    return rest.removeprefix("#\n").lstrip("\n") if units.MARK in first else text

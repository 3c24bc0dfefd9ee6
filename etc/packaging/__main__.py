"""Build the wheel, the deb and the rpm: `python etc/packaging [FOLDER]`."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tree import DOCUMENTS, HERE, LIBRARY, NAME, SAMPLES, bundled, fill, lay_out, pip

from ibacm import __version__

PROJECT = HERE.parents[1]
SUMMARY = "InfiniBand path resolution and caching daemon"
DESCRIPTION = textwrap.fill(
    "ibacm turns a name, IP address, LID or GID into an InfiniBand path record and caches it, so"
    " that a starting job does not overload the subnet administrator. This one is written in"
    " Python, and replaces the ibacm and ib_acme of rdma-core.",
    78,
)
FIELDS = {
    "version": __version__,
    "summary": SUMMARY,
    "maintainer": os.environ.get("PACKAGER", "The ibacm project"),
    "functions": fill("functions.sh"),
}


def build_wheel(work: Path, out: Path) -> Path:
    # From a copy, since setuptools would litter the checkout and reuse what it left there.
    source = work / "source"
    for folder in "acme", "etc", "ibacm", "libacm":
        shutil.copytree(PROJECT / folder, source / folder)
    for file in "pyproject.toml", "README.md":
        shutil.copy(PROJECT / file, source)
    pip("wheel", "--no-deps", "--wheel-dir", out, source)
    return out / f"ibacm-{__version__}-py3-none-any.whl"


def files_in(root: Path) -> dict[str, Path]:
    """By their names on a node."""
    return {
        f"/{path.relative_to(root)}": path for path in sorted(root.rglob("*")) if path.is_file()
    }


def build_rpm(root: Path, work: Path, out: Path) -> None:
    def entry(name: str) -> str:
        if name.startswith("/etc/"):
            return f"%config(noreplace) {name}"
        return f"%doc {name}" if name.startswith("/usr/share/man/") else name

    folders = {f"{LIBRARY}/": "", f"{SAMPLES}/": "", f"{DOCUMENTS}/": "%doc "}
    files = [entry(name) for name in files_in(root) if not name.startswith(tuple(folders))]
    files += [kind + folder for folder, kind in folders.items()]
    provides = (
        f"Provides: bundled(python3dist({name.lower().replace('_', '-')})) = {each.version}"
        for name, each in bundled(root).items()
    )
    spec = work / f"{NAME}.spec"
    spec.write_text(
        fill(
            "rpm/package.spec",
            **{**FIELDS, "functions": FIELDS["functions"].replace("%", "%%")},
            description=DESCRIPTION,
            bundled="\n".join(provides),
            tree=root,
            files="\n".join(files),
        )
    )
    rpm = f"{NAME}-{__version__}-1.noarch.rpm"
    macros = {"_topdir": work, "_rpmdir": out, "_build_name_fmt": rpm}
    defines = [f"--define={name} {value}" for name, value in macros.items()]
    subprocess.run(["rpmbuild", "-bb", "--quiet", *defines, spec], check=True)


def build_deb(root: Path, out: Path) -> None:
    files = files_in(root)
    control = {
        "conffiles": "".join(f"{name}\n" for name in files if name.startswith("/etc/")),
        "md5sums": "".join(
            f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  {name[1:]}\n"
            for name, path in files.items()
            if not path.is_symlink()
        ),
    }
    for template in (HERE / "deb").iterdir():
        control[template.name] = fill(
            f"deb/{template.name}",
            **FIELDS,
            description=DESCRIPTION.replace("\n", "\n "),
            kilobytes=sum(path.stat().st_size // 1024 + 1 for path in files.values()),
        )
    (root / "DEBIAN").mkdir()
    for name, text in control.items():
        (path := root / "DEBIAN" / name).write_text(text, encoding="utf-8")
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    # xz, since Debian 11 cannot unpack the zstd that Ubuntu's dpkg-deb would choose.
    command: list[str | Path] = ["dpkg-deb", "--root-owner-group", "-Zxz", "--build", root, out]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main(folder: str = "dist") -> None:
    os.umask(0o022)
    out = Path(folder).resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        lay_out(work / "root", build_wheel(work, out))
        build_rpm(work / "root", work, out)
        build_deb(work / "root", out)
    print(*sorted(out.glob(f"ibacm*{__version__}*")), sep="\n")


main(*sys.argv[1:])

"""Build the wheel, the debs and the rpms: `python etc/packaging [FOLDER]`."""

from __future__ import annotations

import email.utils
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tree import DOCUMENTS, HERE, LIBRARY, NAME, SAMPLES, bundled, fill, lay_out, pip, put_file

from ibacm import __version__
from ibacm.install.shipped import shipped_text

PROJECT = HERE.parents[1]
HIT_LOOP = f"{NAME}-hitloop"
FIELDS = {
    "version": __version__,
    # Debian requires an address, and the project has none.
    "maintainer": os.environ.get("PACKAGER", "The ibacm project <ibacm@example.org>"),
    "functions": fill("functions.sh", logrotate=shipped_text("logrotate/ibacm")),
    "hit_loop": HIT_LOOP,
}
DESCRIPTIONS = {
    NAME: (
        "InfiniBand path resolution and caching daemon",
        "ibacm turns a name, IP address, LID or GID into an InfiniBand path record and caches it,"
        " so that a starting job does not overload the subnet administrator. This one is written"
        " in Python, and replaces the ibacm and ib_acme of rdma-core.",
    ),
    HIT_LOOP: (
        f"Compiled cache hit loop for {NAME}",
        f"With this package, {NAME} spends less CPU time on each answer from its cache. The daemon"
        " uses it only if their versions are equal, and gives the same answers without it.",
    ),
}


def build_wheel(work: Path, out: Path) -> Path:
    # From a copy, since setuptools would litter the checkout and reuse what it left there.
    source = work / "source"
    for folder in "acme", "etc", "ibacm", "libacm":
        shutil.copytree(PROJECT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in "pyproject.toml", "README.md":
        shutil.copy(PROJECT / file, source)
    os.environ["IBACM_HIT_LOOP"] = "python"  # so that the wheel suits any architecture
    pip("wheel", "--no-deps", "--wheel-dir", out, source)
    return out / f"ibacm-{__version__}-py3-none-any.whl"


def lay_out_hit_loop(root: Path) -> None:
    binary = Path(f"{root}{LIBRARY}/ibacm/serve/_hit_loop.abi3.so")
    binary.parent.mkdir(parents=True)
    flags = "-s", "-fstack-protector-strong", "-Wl,-z,relro,-z,now"
    subprocess.run([sys.executable, PROJECT / "etc/build_hit_loop.py", binary, *flags], check=True)
    binary.chmod(0o644)
    put_file(root, f"/usr/share/doc/{HIT_LOOP}/copyright", "ibacm has no licence yet.\n")


def files_in(root: Path) -> dict[str, Path]:
    """By their names on a node."""
    return {
        f"/{path.relative_to(root)}": path for path in sorted(root.rglob("*")) if path.is_file()
    }


def build_rpm(name: str, template: str, root: Path, out: Path) -> None:
    def entry(file: str) -> str:
        if file.startswith("/etc/"):
            return f"%config(noreplace) {file}"
        return f"%doc {file}" if file.startswith("/usr/share/man/") else file

    folders = {f"{LIBRARY}/": "", f"{SAMPLES}/": "", f"{DOCUMENTS}/": "%doc "}
    files = [entry(file) for file in files_in(root) if not file.startswith(tuple(folders))]
    files += [kind + folder for folder, kind in folders.items()]
    provides = (
        f"Provides: bundled(python3dist({library.lower().replace('_', '-')})) = {each.version}"
        for library, each in bundled(root).items()
    )
    summary, description = DESCRIPTIONS[name]
    spec = root.with_suffix(".spec")
    spec.write_text(
        fill(
            template,
            **{**FIELDS, "functions": FIELDS["functions"].replace("%", "%%")},
            summary=summary,
            description=textwrap.fill(description, 78),
            bundled="\n".join(provides),
            tree=root,
            files="\n".join(files),
        )
    )
    rpm = f"{name}-{__version__}-1.{'noarch' if name == NAME else platform.machine()}.rpm"
    macros = {"_topdir": root.parent, "_rpmdir": out, "_build_name_fmt": rpm}
    defines = [f"--define={macro} {value}" for macro, value in macros.items()]
    subprocess.run(["rpmbuild", "-bb", "--quiet", *defines, spec], check=True)


def build_deb(name: str, templates: str, root: Path, out: Path) -> None:
    changelog = fill("changelog.in", **FIELDS, date=email.utils.formatdate(localtime=True))
    put_file(root, f"/usr/share/doc/{name}/changelog.Debian.gz", changelog)
    files = files_in(root)
    control = {
        "conffiles": "".join(f"{file}\n" for file in files if file.startswith("/etc/")),
        "md5sums": "".join(
            f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  {file[1:]}\n"
            for file, path in files.items()
            if not path.is_symlink()
        ),
    }
    summary, description = DESCRIPTIONS[name]
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    for template in (HERE / templates).iterdir():
        control[template.name] = fill(
            f"{templates}/{template.name}",
            **FIELDS,
            architecture=architecture,
            summary=summary,
            description=textwrap.fill(description, 78, subsequent_indent=" "),
            kilobytes=sum(path.stat().st_size // 1024 + 1 for path in files.values()),
        )
    for file, text in control.items():
        if text:
            put_file(root, f"/DEBIAN/{file}", text, 0o755 if text.startswith("#!") else 0o644)
    # xz, since Debian 11 cannot unpack the zstd that Ubuntu's dpkg-deb would choose.
    command: list[str | Path] = ["dpkg-deb", "--root-owner-group", "-Zxz", "--build", root, out]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main(folder: str = "dist") -> None:
    os.umask(0o022)
    out = Path(folder).resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        lay_out(work / NAME, build_wheel(work, out))
        build_rpm(NAME, "rpm/package.spec", work / NAME, out)
        build_deb(NAME, "deb", work / NAME, out)
        lay_out_hit_loop(work / HIT_LOOP)
        build_rpm(HIT_LOOP, "rpm/hit_loop.spec", work / HIT_LOOP, out)
        build_deb(HIT_LOOP, "deb_hit_loop", work / HIT_LOOP, out)
    print(*sorted(out.glob(f"ibacm*{__version__}*")), sep="\n")


main(*sys.argv[1:])

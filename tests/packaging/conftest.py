import os
import shutil
import sys
from pathlib import Path

import pytest

from ibacm import __version__
from tests import job
from tests.packaging.roots import LIBRARY, PROJECT, SYSTEM_PATH, run

# What rdma-core's rpm does that bears on ours: it owns the options, and stops as it is removed.
# The version is that of an MLNX_OFED build.
C_SPEC = """\
Name: ibacm
Version: 2410mlnx54
Release: 1
Summary: Stands in for the C package
License: None
BuildArch: noarch
AutoReqProv: no
%description
%install
install -D /usr/sbin/ibacm %{buildroot}/usr/sbin/ibacm
install -D /dev/null %{buildroot}/etc/rdma/ibacm_opts.cfg
%preun
[ $1 != 0 ] || systemctl --no-reload disable --now ibacm.service || :
%files
/usr/sbin/ibacm
%config(noreplace) /etc/rdma/ibacm_opts.cfg
"""


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """What `make dist` builds, by the files' extensions. "loop.deb" has the hit loop."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, PROJECT / "etc/packaging", folder)
    return {"loop." * ("hitloop" in path.name) + path.suffix[1:]: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def unpacked(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb") / "tree"
    run("dpkg-deb", "--raw-extract", packages["deb"], folder)
    return folder


@pytest.fixture(scope="session")
def next_deb(unpacked, tmp_path_factory):
    """The same package as a later version."""
    folder = tmp_path_factory.mktemp("next")
    tree = shutil.copytree(unpacked, folder / "tree", symlinks=True)
    for file in tree / "DEBIAN/control", Path(f"{tree}{LIBRARY}/ibacm/__init__.py"):
        file.write_text(file.read_text().replace(__version__, f"{__version__}.1.next"))
    run("dpkg-deb", "-Znone", "--build", tree, folder / "next.deb")
    return folder / "next.deb"


@pytest.fixture(scope="session")
def c_rpm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpm")
    (folder / "c.spec").write_text(C_SPEC)
    macros = f"_topdir {folder}", "_binaries_in_noarch_packages_terminate_build 0"
    run("rpmbuild", "-bb", *(f"--define={macro}" for macro in macros), folder / "c.spec")
    return next(folder.glob("RPMS/*/*.rpm"))


@pytest.fixture
def in_the_guest(packages, unpacked, next_deb, c_rpm, tmp_path):
    """Runs a function of `inside_guest.py`, which finds the packages in `tmp_path`."""
    run("apt-get", "download", "ibacm", cwd=tmp_path)
    next(tmp_path.glob("ibacm_*.deb")).rename(tmp_path / "c.deb")
    files = {"ours.deb": packages["deb"], "ours.rpm": packages["rpm"], "c.rpm": c_rpm}
    for name, file in {**files, "loop.deb": packages["loop.deb"], "next.deb": next_deb}.items():
        shutil.copy(file, tmp_path / name)
    # Compiled here, since the emulated machine would take a minute for it.
    job.build()
    tree = shutil.copytree(unpacked, tmp_path / "tree")
    sources = f"{tree}{LIBRARY}", PROJECT / "ibacm", PROJECT / "libacm"
    run("/usr/bin/python3", "-m", "compileall", "-q", *sources)
    caches = (path.relative_to(tree) for path in tree.rglob("__pycache__"))
    run("tar", "-cf", tmp_path / "byte-code.tar", *caches, cwd=tree)

    guest = PROJECT / "tests/guest/guest", "-t", "1800", "-n", "2"
    script = sys.executable, "-m", "tests.packaging.inside_guest", tmp_path
    # With no virtual environment in PATH, whose programs would hide the package's.
    options = {"cwd": PROJECT, "env": {**os.environ, "PATH": SYSTEM_PATH}}
    return lambda function: print(run(*guest, "--", *script, function, **options))

import shutil
import sys
from pathlib import Path

import pytest

from ibacm import __version__
from tests.job import build_down_port
from tests.lab.conftest import make_lab  # noqa: F401
from tests.packaging.roots import LIBRARY, PROJECT, SYSTEM_PATH, run

# What rdma-core's rpm does that bears on ours: it owns the options, and stops as it is removed.
C_SPEC = """\
Name: ibacm
Version: 44.0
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
    """What `make dist` builds, by the files' extensions."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, PROJECT / "etc/packaging", folder)
    return {path.suffix[1:]: path for path in folder.iterdir()}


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
    """Runs a function of `inside_guest.py`."""
    run("apt-get", "download", "ibacm", cwd=tmp_path)
    next(tmp_path.glob("ibacm_*.deb")).rename(tmp_path / "c.deb")
    files = {"ours.deb": packages["deb"], "ours.rpm": packages["rpm"]}
    for name, file in {**files, "next.deb": next_deb, "c.rpm": c_rpm}.items():
        shutil.copy(file, tmp_path / name)
    shutil.copy(build_down_port(), tmp_path / "down_port.so")
    # Compiled here, since the emulated machine would take a minute for it.
    tree = shutil.copytree(unpacked, tmp_path / "tree")
    run("/usr/bin/python3", "-m", "compileall", "-q", f"{tree}{LIBRARY}")
    caches = (path.relative_to(tree) for path in tree.rglob("__pycache__"))
    run("tar", "-cf", tmp_path / "byte-code.tar", *caches, cwd=tree)

    guest = PROJECT / "tests/guest/guest", "-t", "1800", "-e", "IN_IBACM_GUEST=1"
    script = "/usr/bin/python3", "-m", "tests.packaging.inside_guest", tmp_path
    # `acme restart` allows the new program 60 s, which a guest short of CPU time would need.
    command = "nice", "-n", "-5", *guest, "-e", f"PATH={SYSTEM_PATH}", "--", *script
    return lambda function: print(run(*command, function, cwd=PROJECT))

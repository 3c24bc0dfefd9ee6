"""What dnf and zypper do with the rpm, in a repository, on nodes made of empty packages."""

import pytest

from tests.packaging.roots import run, scratch_root

STUB = """\
Name: {name}
Version: {version}
Release: 1
Summary: Has no files
License: None
{tags}
%description
%files
"""
BASE = "Provides: /bin/sh /usr/bin/python3 coreutils grep sed findutils libibverbs glibc = 2.28"
MLNX_OFED, DOCA, RHEL_8 = "2410mlnx54", "2510.0.11", "35.0"
STUBS = [
    ("base", "1", f"{BASE}\nProvides: python(abi) = 3.6"),
    ("python39", "3.9", "Provides: python(abi) = 3.9"),
    *(("ibacm", version, "") for version in (MLNX_OFED, DOCA, RHEL_8)),
    ("mlnx-ofed-all", "1", f"Requires: ibacm >= {MLNX_OFED}-1"),
    ("doca-ofed", "1", f"Requires: ibacm = {DOCA}-1"),
    ("rdma-core-devel", "1", f"Requires: ibacm%{{?_isa}} = {RHEL_8}-1"),
]
OURS = {"ibacm-python", "ibacm-python-hitloop"}


@pytest.fixture(scope="module")
def root(packages, tmp_path_factory):
    """With the stubs in /stubs, and the repositories /ours, /python and /c."""
    folder = tmp_path_factory.mktemp("stubs")
    for name, version, tags in STUBS:
        text = STUB.format(name=name, version=version, tags=tags)
        (folder / f"{name}-{version}.spec").write_text(text)
    with scratch_root() as root:
        macros = f"_topdir {folder}", f"_rpmdir {root / '/stubs'}"
        defines = [f"--define={macro}" for macro in macros]
        for spec in folder.glob("*.spec"):
            run("rpmbuild", "-bb", *defines, f"--define=_build_name_fmt {spec.stem}.rpm", spec)
        repositories = {
            "/ours": [packages["rpm"], packages["loop.rpm"]],
            "/python": [root / "/stubs/python39-3.9.rpm"],
            "/c": [root / f"/stubs/ibacm-{RHEL_8}.rpm"],
        }
        for name, files in repositories.items():
            (root / name).mkdir()
            run("cp", *files, root / name)
            run("createrepo_c", root / name)
        yield root


class Node:
    """Only rpm's database changes: the stubs have no shell for the scripts."""

    def __init__(self, root, folder, stubs):
        self._root, self._folder = root, folder
        files = (f"/stubs/{stub}.rpm" for stub in ("base-1", *stubs))
        root.run("rpm", "--root", folder, "--install", "--justdb", *files)

    def dnf(self, repositories, *words):
        options = "-y", "--nogpgcheck", "--releasever=8", "--setopt=tsflags=justdb,noscripts"
        sources = (f"--repofrompath={name[1:]},{name}" for name in repositories)
        command = "dnf", f"--installroot={self._folder}", *options, *sources, *words
        return self._root.run("unshare", "--net", *command, check=False)

    def zypper_plan(self, repositories, *words):
        zypper = "unshare", "--net", "zypper", "--root", self._folder, "-n", "--no-gpg-checks"
        for name in repositories:
            self._root.run(*zypper, "addrepo", name, name[1:])
        return self._root.run(*zypper, *words, check=False)

    def installed(self):
        listing = self._root.run("rpm", "--root", self._folder, "-qa", "--qf", "%{NAME} ")
        return set(listing.split()) - {"base"}


@pytest.mark.parametrize(
    ("version", "dependant"), [(MLNX_OFED, "mlnx-ofed-all"), (DOCA, "doca-ofed")]
)
def test_dnf_replaces_any_c_package_and_keeps_what_requires_it(root, tmp_path, version, dependant):
    node = Node(root, tmp_path, [f"ibacm-{version}", f"{dependant}-1"])
    print(node.dnf(["/ours", "/python"], "upgrade"))
    assert node.installed() == {*OURS, "python39", dependant}


def test_dnf_leaves_the_c_package_where_there_is_no_python_39(root, tmp_path):
    node = Node(root, tmp_path, [f"ibacm-{RHEL_8}"])
    assert "nothing provides python(abi) >= 3.9" in node.dnf(["/ours"], "upgrade")
    assert node.installed() == {"ibacm"}


def test_dnf_goes_back_to_c_and_stays_there_if_told_to(root, tmp_path):
    node = Node(root, tmp_path, [f"ibacm-{RHEL_8}", "rdma-core-devel-1", "python39-3.9"])
    repositories = ["/ours", "/c"]
    node.dnf(repositories, "upgrade")
    assert node.installed() == {*OURS, "python39", "rdma-core-devel"}
    print(node.dnf(repositories, "--setopt=obsoletes=0", "swap", "ibacm-python*", "ibacm"))
    print(node.dnf(repositories, "--exclude=ibacm-python*", "upgrade"))
    assert node.installed() == {"ibacm", "python39", "rdma-core-devel"}


def test_zypper_replaces_the_c_package_and_keeps_what_requires_it(root, tmp_path):
    node = Node(root, tmp_path, [f"ibacm-{DOCA}", "doca-ofed-1"])
    plan = node.zypper_plan(["/ours", "/python"], "install", "--dry-run", "ibacm-python")
    assert "package is going to be REMOVED:\n  ibacm\n" in plan
    assert "\n  ibacm-python ibacm-python-hitloop python39\n" in plan

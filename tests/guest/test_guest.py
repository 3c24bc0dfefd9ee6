"""Runs the tests under inside/ in one boot of the guest, and reports each as a test here."""

import ast
import compileall
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests import job

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
GUEST_SECONDS = 3000  # several times what an idle machine needs
CONTROL = os.environ.get("GUEST_CONTROL", "")

pytestmark = pytest.mark.timeout(GUEST_SECONDS + 600)  # the first run also fetches the kernel


def inner_tests():
    """Found without importing them, which most runs have no need to."""
    return [
        f"{path.name}::{node.name}"
        for path in sorted((HERE / "inside").glob("test_*.py"))
        for node in ast.parse(path.read_text()).body
        if getattr(node, "name", "").startswith("test_")
    ]


def compile_here(runner):
    """Compilers are far slower in the guest."""
    job.build()
    for package in "libacm", "ibacm", "acme":
        compileall.compile_dir(ROOT / package, quiet=1)
    # pytest has its own byte code for tests and plugins, which only it can write.
    environment = {"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([*runner, "--collect-only", "-qq"], cwd=ROOT, env=environment, check=True)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """The JUnit cases of each selected test; a parametrised one has several."""
    selected = [
        str(HERE / "inside" / item.callspec.params["name"])
        for item in request.session.items
        if item.path == request.path
    ]
    report = tmp_path_factory.mktemp("guest") / "junit.xml"
    guest = [HERE / "guest", "-t", str(GUEST_SECONDS), "-w", report.parent, "-n", "3", "-s", "2"]
    guest += ["-e", f"GUEST_CONTROL={CONTROL}"]
    guest += ["-e", "IN_IBACM_GUEST=1", "-e", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    runner = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=10"]
    runner += ["-p", "pytest_trio.plugin", "-p", "pytest_timeout"]
    compile_here([*runner, *selected])
    done = subprocess.run(
        [*guest, "--", *runner, f"--junitxml={report}", *selected],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    print(done.stdout)
    if done.returncode not in (0, 1) or not report.exists():
        pytest.fail(f"the guest ended with status {done.returncode}:\n{done.stdout}", pytrace=False)
    cases = {}
    for case in ElementTree.parse(report).iter("testcase"):
        module = case.get("classname").rpartition(".")[2]
        cases.setdefault(f"{module}.py::{case.get('name').partition('[')[0]}", []).append(case)
    return cases


@pytest.mark.parametrize("name", inner_tests())
def test_in_the_guest(results, name):
    assert name in results, "it did not run"
    faults = [
        f"{case.get('name')}: {outcome.tag}\n{outcome.text}"
        for case in results[name]
        for outcome in case
        if outcome.tag in ("failure", "error") or (outcome.tag == "skipped" and not CONTROL)
    ]
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)

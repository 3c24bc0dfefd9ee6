"""Installing with pip, an old one too, in a new environment outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ibacm import __version__
from tests.fake_daemons import reserved_port
from tests.packaging.roots import PROJECT, scratch_root

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
HOST1 = "127.61.25.1"
LOAD_HIT_LOOP = "from ibacm.serve import _hit_loop; print(_hit_loop.VERSION)"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_source(folder):
    """setuptools would litter the checkout, and reuse what it left there."""
    for name in run("git", "ls-files", "-z", cwd=PROJECT).split("\0"):
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((PROJECT / name).read_bytes())


@pytest.mark.parametrize("has_compiler", [True, False])
def test_pip_21_over_setuptools_58_installs_the_project(tmp_path, has_compiler):
    """As on RHEL 9. Left alone, these two install an empty package named UNKNOWN."""
    with scratch_root() as root:
        site = root.run("/usr/bin/python3", "-c", "import site; print(site.getsitepackages()[0])")
        old = "--upgrade", "--no-compile", "pip==21.3.1", "setuptools==58.1.0"
        run(sys.executable, "-m", "pip", "install", "-t", root / site.strip(), *old, cwd=tmp_path)
        root.run(
            "/usr/bin/python3", "-m", "venv", "--system-site-packages", "--without-pip", "/env"
        )
        copy_source(root / "/source")
        if not has_compiler:
            root.run("sh", "-c", "rm /usr/bin/cc /usr/bin/*gcc*")
        pip = "/env/bin/python", "-m", "pip"
        assert root.run(*pip, "--version").startswith("pip 21.3.1 ")
        assert "installed ibacm-" in root.run(*pip, "install", "--no-deps", "/source")
        assert root.run("/env/bin/ibacm", "--version") == f"ibacm {__version__}\n"
        loaded = root.run("/env/bin/python", "-c", LOAD_HIT_LOOP, check=False)
        assert loaded == f"{__version__}\n" if has_compiler else "ImportError" in loaded


@pytest.fixture
def port():
    with reserved_port(HOST1) as number:
        yield number


def test_an_installation_from_git_runs_everything(tmp_path, port):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, ibacm, acme, ib_acme = (
        tmp_path / "env/bin" / name for name in ("python", "ibacm", "acme", "ib_acme")
    )
    pip = python, "-m", "pip", "--disable-pip-version-check"
    run(*pip, "install", "--no-compile", f"git+{PROJECT.as_uri()}", cwd=tmp_path)

    service = f"{HOST1}:{port}"
    command = ibacm, "--simulate", "2", "--port", str(port)
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE) as subnet:
        try:
            assert subnet.stdout.readline()
            script = (
                "import libacm, pathlib;"
                f"print(libacm.connect({service!r}).resolve('host2').dlid);"
                "print(*pathlib.Path(libacm.__file__).parent.glob('py.typed'))"
            )
            lid, marker = run(python, "-c", script, cwd=tmp_path).splitlines()
            assert lid == "12"
            assert Path(marker).is_relative_to(tmp_path / "env")
            header, row = run(acme, "-P", service, cwd=tmp_path).splitlines()
            assert header.startswith("Destination,Error Count,Resolve Count,")
            assert row.startswith(f"{service},0,1,")
            status = json.loads(run(acme, "status", "-S", service, "--json", cwd=tmp_path))
            assert status["hit_loop"] == "compiled"
        finally:
            subnet.terminate()
    assert subnet.returncode == 0

    run(ibacm, "--install-files", "root", cwd=tmp_path)
    unit = (tmp_path / "root/usr/local/lib/systemd/system/ibacm.service").read_text()
    assert f"\nExecStart={ibacm} --systemd\n" in unit
    assert (tmp_path / "root/usr/local/share/man/man8/ibacm.8").is_file()
    run(ib_acme, "-O", "-D", "generated", cwd=tmp_path)
    run(acme, "check", "-O", "generated/ibacm_opts.cfg", "-A", os.devnull, cwd=tmp_path)

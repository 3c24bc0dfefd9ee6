"""The `ibacm` program up to where it would need a fabric."""

import os
import signal
import subprocess
import sys

import attrs
import pytest

import ibacm
from ibacm.cli import main
from ibacm.config.files import ConfigFiles
from ibacm.config.lines import ConfigError


@pytest.mark.parametrize(
    "arguments",
    [
        "-x",
        "-O",
        "start",
        "--simulate 0",
        "--simulate two",
        "--simulate 2 --port 65536",
        "--simulate 2 --systemd",
        "--simulate 2 -O file",
        "--port 7000",
    ],
)
def test_a_bad_command_line_prints_the_usage_and_exits_1(capsys, arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments.split())
    assert ending.value.code == 1
    assert capsys.readouterr().err.startswith("usage: ibacm")


def test_the_users_own_text_is_escaped_in_errors(capsys):
    with pytest.raises(SystemExit):
        main(["x\x1bc"])
    assert main(["--install-files", "/dev/null/x\x1bc"]) == 1
    assert capsys.readouterr().err.count("x\\x1bc") == 2


def test_version(capsys):
    with pytest.raises(SystemExit) as ending:
        main(["--version"])
    assert (ending.value.code, capsys.readouterr().out) == (0, f"ibacm {ibacm.__version__}\n")


@pytest.fixture
def start(tmp_path):
    """Start the daemon with a pyverbs whose import runs `code`."""

    def start(mode, code):
        (tmp_path / "pyverbs.py").write_text(f"{code}\nraise ModuleNotFoundError(name='pyverbs')")
        (tmp_path / "opts").write_text(f"lock_file {tmp_path}/no/lock\nlog_file {tmp_path}/log")
        return subprocess.Popen(
            [sys.executable, "-m", "ibacm", mode, "-O", tmp_path / "opts", "-A", os.devnull],
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


HANG = "import time; print(flush=True); time.sleep(200)"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_the_imports_ends_it_with_0(start, number):
    daemon = start("-P", HANG)
    daemon.stdout.readline()
    daemon.send_signal(signal.SIGHUP)
    daemon.send_signal(number)
    assert (daemon.communicate(), daemon.returncode) == (("", ""), 0)


def test_a_signal_to_the_waiting_parent_ends_the_daemon_too(start):
    parent = start("-D", HANG)
    parent.stdout.readline()
    parent.terminate()
    assert parent.communicate()[1] == "ibacm: the daemon exited with status 0 before it served\n"
    assert parent.returncode == 1


def test_the_parent_reports_a_daemon_that_was_killed(start):
    parent = start("-D", "import os; os.kill(os.getpid(), 9)")
    assert parent.communicate()[1] == "ibacm: the daemon was killed by signal 9 before it served\n"
    assert parent.returncode == 1


def test_a_named_file_that_never_was_there_fails_a_reload(tmp_path):
    files = ConfigFiles(str(tmp_path / "mistyped"), os.devnull)
    running = files.load()
    with pytest.raises(ConfigError, match="mistyped:0: cannot be read"):
        files.reload(running)


def test_a_typo_in_a_reload_keeps_the_value_in_force_and_names_it(tmp_path):
    files = ConfigFiles(str(tmp_path / "opts"), os.devnull)
    (tmp_path / "opts").write_text("timeout 500\nserver_mode loop\nretries 7\nlog_file stderr\n")
    running = files.load()
    (tmp_path / "opts").write_text(f"timeout 1s\nserver_mode lop\nlog_file {tmp_path}\n")
    config = files.reload(running)
    assert config.options == attrs.evolve(running.options, retries=2)
    assert [problem.message.rpartition("; ")[2] for problem in config.problems] == [
        "using timeout 500",
        "using server_mode loop",
        f"log_file {tmp_path} is a folder",
    ]


def test_a_reload_keeps_the_log_if_the_new_one_has_no_folder(tmp_path):
    files = ConfigFiles(str(tmp_path / "opts"), os.devnull)
    (tmp_path / "opts").write_text("log_file stderr\n")
    running = files.load()
    (tmp_path / "opts").write_text(f"log_file {tmp_path}/absent/log\nretries 7\n")
    config = files.reload(running)
    assert (config.options.log_file, config.options.retries) == ("stderr", 7)
    assert "absent/log does not exist" in str(*config.problems)

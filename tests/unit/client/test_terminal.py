"""What appears only on a terminal."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from ib_acme.cli import SUBCOMMANDS, main
from ib_acme.terminal import paint, table
from tests.fake_daemons import Daemon, refusing_port


class Terminal:
    def isatty(self):
        return True


def test_colour_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert (paint("x", "red"), paint("x", "red", Terminal())) == ("x", "\x1b[31mx\x1b[0m")
    monkeypatch.setenv("NO_COLOR", "1")
    assert paint("x", "red", Terminal()) == "x"


def test_columns_align_whatever_their_colour(capsys):
    red = "\x1b[31mab\x1b[0m"
    assert table(["A", "N"], [[red, 1], ["wide", 100]]) == f"A       N\n{red}      1\nwide  100"


def on_terminal(*argv, until=None, columns=100):
    """All that the command writes to a terminal. It is interrupted once `until` has appeared."""
    master, slave = os.openpty()
    subprocess.run(
        ["stty", "rows", str(columns // 4), "cols", str(columns)], stdin=slave, check=True
    )
    with subprocess.Popen(
        [sys.executable, "-m", "ib_acme", *argv],
        stdout=slave,
        stderr=slave,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(slave)
        written = b""
        with open(master, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                written += data
                if until and until in written:
                    process.send_signal(signal.SIGTERM)
    return written.decode()


@pytest.mark.parametrize("columns", [100, 0])
def test_a_progress_bar_and_advice(start, columns):
    service = start(Daemon()).service
    written = on_terminal("-S", service, "-f", "n", "-d", "host[2-4],nobody", columns=columns)
    assert "resolving:" in written
    assert "0/4" in written
    assert "acme: cannot resolve nobody: nobody answered" in written


def test_watch_is_a_live_table(start):
    with refusing_port() as closed:
        hosts = f"{start(Daemon()).service},{closed}"
        written = on_terminal("-P", hosts, "--watch", "0.05", "--timeout", "60", until=b" 0.0 ")
    assert written.count("\x1b[H") >= 2
    for text in "RESOLVE/s", "Connection refused", "1 of 2 up", "other hosts answer":
        assert text in written


@pytest.mark.parametrize("word", SUBCOMMANDS)
def test_a_stray_argument_is_escaped(capsys, word):
    with pytest.raises(SystemExit):
        main([word, *["list"] * (word == "cache"), "--x\x1bc"])
    assert "--x\\x1bc" in capsys.readouterr().err


def test_a_generated_files_name_is_escaped(capsys, tmp_path):
    assert main(["-O", "-V", "-D", f"{tmp_path}/x\x1bc"]) == 0
    assert "x\\x1bc/ibacm_opts.cfg" in capsys.readouterr().out


def test_the_help_lists_every_subcommand(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    section = capsys.readouterr().out.partition("Subcommands:\n")[2].partition("\n\n")[0]
    listed = [line.split()[0] for line in section.splitlines()]
    assert listed == [*SUBCOMMANDS] and {"restart", "hosts"} <= {*listed}

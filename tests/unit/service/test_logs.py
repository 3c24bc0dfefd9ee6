import errno
import logging
import os
import re
from contextlib import closing

import pytest

from ibacm.config.lines import Problem
from ibacm.config.options import Options
from ibacm.service import logs
from ibacm.service.logs import NOTICE, DaemonLog
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def patient_close(monkeypatch):
    """So that an overloaded machine still writes every line, and other tests keep their logger."""
    monkeypatch.setattr(logs, "_CLOSE_SECONDS", 30)
    yield
    logging.getLogger("ibacm").propagate = True
    logging.getLogger("ibacm").setLevel(logging.NOTSET)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ibacm.log"


def open_log(target, level=0, **keywords):
    return closing(DaemonLog(Options(log_file=str(target), log_level=level), **keywords))


def messages(file):
    return [line.partition(" ")[2] for line in file.read_text().splitlines()]


def wait_until_logged(file, text):
    wait_for(lambda: file.exists() and text in file.read_text())


@pytest.mark.parametrize(("level", "count"), [(0, 3), (1, 4), (2, 5)])
def test_three_levels_append_to_the_file(file, level, count):
    file.write_text("earlier run\n")
    with open_log(file, level) as log:
        for severity in logging.ERROR, logging.WARNING, NOTICE, logging.INFO, logging.DEBUG:
            log.logger.log(severity, "x")
    everything = ["error: x", "warning: x", "notice: x", "info: x", "debug: x"]
    assert messages(file) == ["run", *everything[:count]]


@pytest.mark.parametrize(("target", "index"), [("stdout", 0), ("stderr", 1)])
def test_standard_streams(capfd, target, index):
    with open_log(target) as log:
        log.logger.error("hello")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\S+ error: hello\n", capfd.readouterr()[index])


def test_a_file_that_cannot_be_opened_falls_back_to_standard_error(capfd, file):
    with open_log(file / "below") as log:
        log.logger.error("hello")
    assert re.search(r"cannot open .*below: No such file.*\n.*hello", capfd.readouterr().err)


def test_a_message_is_one_line_of_text_whatever_it_holds(file):
    with open_log(file) as log:
        log.logger.error("peer %s", "a\n\x1b[2J\udcff")
        log.logger.error("slip %d", "text")
    assert messages(file) == [r"error: peer a\n\x1b[2J\udcff", "error: slip %d ('text',)"]


def test_a_flood_is_limited_counted_and_hides_nothing_else(file):
    now = [0.0]
    with open_log(file, clock=lambda: now[0]) as log:

        def flood(count):
            for _ in range(count):
                log.logger.warning("flood")

        flood(1000)
        log.logger.warning("other")
        now[0] += 1
        flood(5)
    assert messages(file) == [
        *["warning: flood"] * 100,
        "warning: other",
        "warning: flood (900 similar lines suppressed)",
        "warning: flood",
        "notice: 3 more lines suppressed",
    ]


def test_every_configuration_problem_is_logged(file):
    with open_log(file) as log:
        log.report(Problem("f", line, "bad") for line in range(300))
    assert messages(file) == [f"warning: f:{line}: bad" for line in range(300)]


def test_renaming_and_reopening_loses_nothing(file):
    with open_log(file) as log:
        log.logger.error("1")
        wait_until_logged(file, "error: 1")
        old = file.rename(file.with_suffix(".1"))
        log.logger.error("2")
        log.configure(Options(log_file=str(file)))
        log.logger.error("3")
    assert (messages(old), messages(file)) == (["error: 1", "error: 2"], ["error: 3"])


def test_copytruncate_leaves_no_hole(file):
    with open_log(file) as log:
        log.logger.error("1")
        wait_until_logged(file, "error: 1")
        os.truncate(file, 0)
        log.logger.error("2")
    assert b"\0" not in file.read_bytes()
    assert messages(file) == ["error: 2"]


def test_a_full_disk_costs_only_lines_and_they_are_counted(file):
    with open_log("/dev/full") as log:
        log.logger.error("lost")
        log.logger.error("lost")
        log.configure(Options(log_file=str(file)))
        log.logger.error("kept")
    assert messages(file) == ["warning: 2 lines could not be logged", "error: kept"]


def test_a_line_that_the_disk_cut_does_not_swallow_the_next(file, monkeypatch):
    def write(descriptor, data):
        if data == b"rst\n":
            raise OSError(errno.ENOSPC, "full")
        return real(descriptor, data.removesuffix(b"rst\n"))

    real = os.write
    monkeypatch.setattr(os, "write", write)
    with open_log(file) as log:
        log.logger.error("first")
        log.logger.error("next")
    assert messages(file) == ["error: fi", "warning: 1 lines could not be logged", "error: next"]


def test_a_stuck_pipe_blocks_neither_logging_nor_the_exit(file, monkeypatch):
    monkeypatch.setattr(logs, "_CLOSE_SECONDS", 0.01)
    os.mkfifo(file)
    reader = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    total = 2 * logs.MAX_WAITING_LINES
    with open_log(file) as log:
        log.report(Problem("f", line, "x" * 50) for line in range(total))
    os.set_blocking(reader, True)
    with open(reader) as pipe:
        text = wait_for(pipe.read)
    lost = sum(map(int, re.findall(r"(\d+) lines could not be logged", text)))
    assert lost > 0
    assert text.count("xx\n") + lost == total

"""`acme usage` and `observe yes`, with the real librdmacm, rdma-core's ib_acme and real users."""

import functools
import os
import sys

import pytest

from tests.job import Job
from tests.lab.operate.node import NOBODY, acme, acme_json
from tests.lab_driver import C_ACME, OUR_ACME
from tests.waiting import wait_for

WITH_LIBACM = "import libacm; print(libacm.resolve('192.0.2.2').dlid)"


def callers(lab, wrapper=()):
    rows = acme_json(lab, "usage", wrapper=wrapper)["callers"]
    return {(row["name"], row["user"]): row for row in rows}


def figures(row, *keys):
    return tuple(row[key] for key in keys)


@pytest.mark.parametrize("server_mode", ["unix", "loop"])
def test_a_trial_from_observing_to_live_and_back(lab, server_mode):
    def reload(observe):
        lab.configure("host1", f"server_mode {server_mode}\nannounce no\nobserve {observe}\n")
        assert f"now in force: observe {observe}" in acme(lab, "reload").stdout

    lab.start_ours("host1", f"server_mode {server_mode}\nobserve yes\n")
    assert "observing" in acme(lab, "status").stdout
    with Job(functools.partial(lab.popen, "host1")) as job:
        assert job.ask("192.0.2.2") == 0
        wait_for(lambda: callers(lab)["job", "root"]["queries_sent"] == 1)
        assert job.ask("192.0.2.2") == 0
        wait_for(lambda: callers(lab)["job", "root"]["audits_agreed"] == 1)

        # The second is how the packages' launcher runs it where python3 is too old.
        for tool in [C_ACME], [sys.executable, OUR_ACME]:
            assert "dlid: 12" in lab.run("host1", *tool, "-f", "i", "-d", "192.0.2.2").stdout
        assert lab.run("host1", sys.executable, "-c", WITH_LIBACM).stdout == "12\n"

        reload("no")
        assert [job.ask("192.0.2.2") for _ in range(3)] == [12] * 3
        assert acme(lab, "restart").returncode == 0
        assert job.ask("192.0.2.2") == 12
        reload("yes")
        assert job.ask("192.0.2.2") == 0
    rows = callers(lab)
    keys = "requests", "declined", "would_hit", "queries_saved"
    assert figures(rows["job", "root"], *keys) == (7, 3, 2, 4)
    assert figures(rows["acme", None], *keys) == (2, 0, 0, 0)


def test_short_lived_programs_are_named_and_a_user_sees_only_their_own(lab):
    lab.start_ours("host1", "log_level 2\n")
    # Anyone can give a program a name that would clear the screen or forge a line.
    name = b"a\x1b[2J\n\xff"
    rename = f"open('/proc/self/comm', 'wb', 0).write({name!r}); "
    lab.run("host1", "getroute", "192.0.2.2")
    lab.run("host1", *NOBODY, sys.executable, "-c", rename + WITH_LIBACM)
    assert callers(lab).keys() == {("getroute", "root"), (os.fsdecode(name), "nobody")}
    assert callers(lab, NOBODY).keys() == {(os.fsdecode(name), "nobody")}

    escaped = r"a\x1b[2J\n\udcff"
    assert f"program  {escaped}  nobody" in acme(lab, "usage").stdout
    line = lab.wait_for_log("host1", "of user 65534")
    assert line.endswith(
        f"{escaped} of user 65534 asked for 192.0.2.2: LID 12, SL 0, from the cache"
    )

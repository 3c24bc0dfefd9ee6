"""When OpenSM is better reached through umad."""

import os
import signal

from libacm import Gid
from tests.lab_driver import OUR_ACME, gid_of
from tests.lab_observe import resolve


def test_an_sm_that_answers_only_qp_1_is_reached_through_umad(lab):
    lab("sa-ignores", "verbs")
    lab.start_ours("host1")
    assert resolve(lab, "host1", Gid(gid_of("host2"))).dlid == 12
    lab.start_ours("host2", "sa_transport umad\n")
    assert resolve(lab, "host1", "host2").dlid == 12
    assert "SM at LID 1, through umad" in lab.run("host1", OUR_ACME, "status").stdout
    assert lab.final_log("host1").count("answers only QP 1") == 1


def test_through_umad_crashes_leave_no_more_subscriptions_than_one_daemon_has(lab):
    """OpenSM knows a subscriber by its queue pair, and QP 1 is the same for the next daemon."""
    for _ in range(2):
        pid = lab.start_ours("host1", "sa_notices yes\nsa_transport umad\n")
        lab.wait_for_log("host1", "subscribed")
        os.kill(pid, signal.SIGKILL)
        assert lab.run("host2", "saquery", "IIR").stdout.count(gid_of("host1")) == 2

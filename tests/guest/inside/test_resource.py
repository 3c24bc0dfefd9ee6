"""`acme resource` beside iproute2's `rdma resource`, on one kernel."""

import json
import os
from pathlib import Path

import pytest

from ib_acme.cli import main
from tests.guest import workload
from tests.guest.inside.system import shell


@pytest.fixture
def acme(capsys):
    def run(arguments):
        assert main(arguments.split()) == 0
        return capsys.readouterr().out

    return run


def assert_equal_to_rdma(acme, arguments):
    text = shell(f"rdma {arguments}")
    assert text, arguments
    assert acme(arguments) == text
    assert json.loads(acme(f"{arguments} -j")) == json.loads(shell(f"rdma -j {arguments}"))


def test_user_and_kernel_resources_and_their_filters(acme, dummy_ib0):
    with workload.some_of_each() as (datagram, _):
        for words in [
            "",
            "show rxe0",
            "show qp",
            "show cq",
            "show cm_id",
            "show qp link dummy_ib0",
            "show qp link rxe0/1 type ud,RC",
            "show qp link rxe0/-",
            f"show qp lqpn 0-1,{datagram.qp_num}",
            f"show qp pid {os.getpid()} state RTS",
            "show cq dev rxe0 poll-ctx workqueue",
            "show cm_id state LISTEN src-addr 192.0.2.1",
            "show cm_id dst-port 7471",
        ]:
            assert_equal_to_rdma(acme, f"resource {words}")


def test_two_thousand_queue_pairs(acme):
    with workload.queue_pairs([workload.UC] * 1990 + [workload.UD] * 10):
        text = acme("resource show qp")
        assert text.count(f" pid {os.getpid()} ") == 2000
        assert text == shell("rdma resource show qp")
        assert_equal_to_rdma(acme, "resource")


def test_a_process_name_is_escaped(acme):
    name = Path("/proc/self/comm")
    before = name.read_text().strip()
    with workload.queue_pairs([workload.UC]):
        name.write_bytes(b"a\x1b[2J\nb\xff")
        text, document = acme("resource qp type UC"), acme("resource qp type UC --json")
        name.write_text(before)
    assert text.endswith(" comm a\\x1b[2J\\nb\\xff \n")
    assert json.loads(document)[0]["comm"] == "a\x1b[2J\nb\\xff"


@pytest.fixture
def driver_qp():
    shell("modprobe dummy_ib driver_details=1")
    yield
    shell("rmmod dummy_ib")


def test_driver_details(acme, driver_qp):
    def count(options):
        return json.loads(acme(f"{options} -j resource show dummy_ib0"))[0]["qp"]

    assert (count(""), count("-d"), count("-dd")) == (3, 3, 4)  # QP 0, QP 1 and IPoIB's
    assert_equal_to_rdma(acme, "resource show qp")
    assert "DRIVER" not in acme("-d resource show qp")
    first, second, _ = acme("-dd resource show qp type DRIVER").splitlines()
    assert " type DRIVER subtype REG_UMR state RTS sq-psn 0 comm [dummy_ib] " in first
    assert second.startswith("    drv_wire none drv_depth 128 drv_flags 0x2a ")
    # Older versions of rdma keep the attributes on the resource's own line.
    assert acme("-dd resource show cq").split() == shell("rdma -dd resource show cq").split()
    assert json.loads(acme("-jdd resource cq")) == json.loads(shell("rdma -jdd resource show cq"))

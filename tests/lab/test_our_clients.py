"""libacm and acme against the real C daemon, and against ours."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

import libacm
from libacm import Gid, Lid, PathRecord
from tests.lab.rig.record import BASE_OPTIONS, LAB_OPTIONS
from tests.lab_driver import C_ACME, OUR_ACME, PROJECT, Lab, gid_of, is_running
from tests.waiting import wait_for

BLUE = "host1-blue ibsim0 1 8002\n"
# One part for each set-up: both partitions, `server_mode loop`, one partition, no daemon.
PARTS = [
    {
        command: (output, int(status))
        for command, output, status in re.findall(
            r"^\$ (.*)\n((?s:.*?))\[exit (\d+)\]$", part, re.M
        )
    }
    for part in (PROJECT / "fixtures/ib_acme-output.txt").read_text().split("\n# With ")
]
SOCKET = "/run/ibacm-unix.sock"


@pytest.fixture(scope="module")
def lab():
    with Lab(*LAB_OPTIONS, trace=False) as lab:
        lab.start_c("host2", addresses="host2-blue ibsim0 1 8002\n")
        lab.start_c("host3", "server_mode loop\n")
        yield lab


def test_libacm_against_c(lab):
    lab.start_c("host1", BASE_OPTIONS, BLUE)
    with libacm.connect(lab.socket("host1")) as acm:
        path = acm.resolve("host2")
        assert (path.slid, path.dlid, path.dgid, path.pkey) == (11, 12, gid_of("host2"), 0xFFFF)
        assert acm.resolve("192.0.2.2") == acm.resolve("2001:db8::2") == acm.query_sa(path) == path
        assert acm.resolve_path(PathRecord(dlid=12, pkey=0xFFFF)) == path
        assert acm.resolve("host2-blue", source="host1-blue").pkey == 0x8002
        assert acm.resolve(Lid(12)).dgid == path.dgid
        assert acm.resolve(Gid(path.dgid), source=Gid(path.sgid)).dlid == 12
        assert [(each.pkey, each.addresses[0]) for each in acm.endpoints()] == [
            (0x8002, "host1-blue"),
            (0xFFFF, "host1"),
        ]
        assert acm.perf(2) == acm.perf("host1") != acm.perf(1)
        assert [each.dlid for each in acm.resolve_many(["host3", "host2"] * 100)] == [13, 12] * 100
        assert acm.perf().error == 1  # the one name that was tried without a source

        for start in lab.start_ours, lab.start_c:
            start("host1")
            assert [each.dlid for each in acm.resolve_many(["host3", "host2"])] == [13, 12]


async def test_the_trio_client_against_c(lab):
    lab.start_c("host1", BASE_OPTIONS, BLUE)
    async with libacm.aio.connect(lab.socket("host1")) as acm:
        found, silent, same = await acm.resolve_many(["host2", "host4", "192.0.2.2"])
        assert isinstance(silent, libacm.ResolveTimeout)
        assert found == same == await acm.query_sa(found) == await acm.resolve("host2")
        assert (await acm.resolve_path(PathRecord(dlid=13, pkey=0xFFFF))).dgid == gid_of("host3")
        assert (await acm.perf()).resolve == 7
        assert len(await acm.endpoints()) == 2


@pytest.mark.parametrize(("daemon", "dead"), [("ours", 10_000), ("c", 32)])
def test_asyncio_tasks_on_dead_names_hold_up_no_hit(lab, daemon, dead):
    # Nothing times out meanwhile, so a hit that waited for a dead name would never come.
    getattr(lab, f"start_{daemon}")("host1", BASE_OPTIONS + "timeout 600000\n")

    async def main():
        async with libacm.aio.connect(lab.socket("host1"), timeout=200) as acm:
            path = await acm.resolve("host2", "host1")
            calls = [asyncio.ensure_future(acm.resolve(f"dead{n}", "host1")) for n in range(dead)]
            await asyncio.sleep(0)
            assert await acm.resolve("host2", "host1") == path
            assert not all(call.done() for call in calls)
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
            assert await acm.resolve("host2", "host1") == path

    asyncio.run(main())


def test_thousands_of_timed_out_tasks_leave_the_c_daemon_its_slots(lab):
    lab.start_c("host1", BASE_OPTIONS + "timeout 600000\n")

    async def main():
        async with libacm.aio.connect(lab.socket("host1"), timeout=2) as acm:
            calls = []
            for number in range(3000):
                calls.append(asyncio.ensure_future(acm.resolve(f"dead{number}", "host1")))
                await asyncio.sleep(0.0005)  # so that they time out one after another
            return await asyncio.gather(*calls, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(main())} == {libacm.ServiceTimeout}
    with libacm.connect(lab.socket("host1")) as acm:
        assert 0 < acm.perf().resolve <= 64


def test_the_fleet_form_reads_the_c_daemon_over_tcp(lab):
    theirs = lab.run("host3", C_ACME, "-S", "127.0.0.1", "-P").stdout.splitlines()[1]
    result = lab.run("host3", OUR_ACME, "-P", "127.0.0.1,127.0.0.2", check=False)
    assert result.stdout.splitlines()[1:3] == [theirs, "127.0.0.2,,,,,,,"]
    assert (result.returncode, result.stdout.count("other hosts answer")) == (1, 1)


@pytest.mark.parametrize("grh", ["without", "with"])
def test_a_datagram_follows_a_resolved_path(lab, grh):
    lab.start_ours("host1")
    program = ["env", f"PYTHONPATH={PROJECT}", sys.executable, "-m", "tests.lab.inside_datagram"]
    with lab.popen("host2", *program, "receive", stdout=subprocess.PIPE, text=True) as receiver:
        lab.run("host1", *program, "send", "host2", receiver.stdout.readline().strip(), grh)
        assert receiver.stdout.read() == f"hello from 11 {grh}\n"


def test_address_attributes_of_a_routed_path():
    path = PathRecord(
        dgid="2001:db8::c", dlid=7, slid=0x183, sl=5, rate=16, hop_limit=64, traffic_class=8
    )
    made = path.to_ah_attr(2, sgid_index=1)
    assert (made.port_num, made.dlid, made.sl, made.src_path_bits) == (2, 7, 5, 3)
    assert (made.static_rate, made.is_global, made.sgid_index) == (16, 1, 1)
    assert (Gid(made.dgid), made.hop_limit, made.traffic_class) == (path.dgid, 64, 8)
    with pytest.raises(libacm.InvalidRequest):
        path.to_ah_attr(256)


def test_queue_pair_attributes():
    path = PathRecord(dlid=7, slid=3, sl=5, mtu=4, packet_lifetime=18)
    made = path.to_qp_attr(2, dest_qp_num=9, rq_psn=1, sq_psn=2, pkey_index=3)
    assert (made.qp_state, made.port_num, made.path_mtu, made.timeout) == (2, 2, 4, 19)
    assert (made.dest_qp_num, made.rq_psn, made.sq_psn, made.pkey_index) == (9, 1, 2, 3)
    assert (made.ah_attr.dlid, made.ah_attr.sl, made.ah_attr.port_num) == (7, 5, 2)
    odd = [PathRecord(mtu=7, packet_lifetime=lifetime).to_qp_attr() for lifetime in (0, 63)]
    assert [(each.path_mtu, each.timeout) for each in odd] == [(5, 14), (5, 31)]
    elsewhere = PathRecord(mtu=4, pkey=0x8002)
    assert elsewhere.to_qp_attr(pkey_index=0).pkey_index == 0
    with pytest.raises(libacm.InvalidRequest, match="give pkey_index"):
        elsewhere.to_qp_attr()
    for bad in PathRecord().to_qp_attr, lambda: path.to_qp_attr(dest_qp_num=1 << 24):
        with pytest.raises(libacm.InvalidRequest):
            bad()


def run_all(lab, commands):
    """Each command's output and status. One shell runs them, as entering a host takes a while."""
    script = "".join(f'{command}; echo "[exit $?]"\n' for command in commands)
    results = re.findall(r"(?s)(.*?)\[exit (\d+)\]\n", lab.run("host1", "sh", "-c", script).stdout)
    assert len(results) == len(commands)
    return [(output, int(status)) for output, status in results]


def check(lab, expected):
    ours = [re.sub("^ib_acme", shlex.quote(OUR_ACME), command) for command in expected]
    assert dict(zip(expected, run_all(lab, ours))) == expected


def failing(run):
    """A failed -P or -e shows in our status."""
    return run[0].replace("status 0x0", "status 0xffffffff"), 255


def expected_paths(daemon):
    runs = {command: run for command, run in PARTS[0].items() if re.search(" -d ", command)}
    runs["ib_acme -f n -s host1 -d 'host[9,2]'"] = failing(
        runs["ib_acme -f n -s host1 -d 'host[9,2]'"]
    )
    runs["ib_acme -f n -d host2"] = runs["ib_acme -f n -s host1 -d host2"]
    runs["ib_acme -d 12"] = (
        runs["ib_acme -f l -d 12 -v"][0].replace("SA verification: success\n", ""),
        0,
    )
    if daemon == "ours":
        for command, (output, status) in runs.items():
            if "-s host1-blue" not in command:  # no P_Key means the default one, not the last
                runs[command] = output.replace("pkey: 0x8002", "pkey: 0xffff"), status
        to_host3 = PARTS[2]["ib_acme -f l -d 13 -v"][0]
        runs["ib_acme -f l -d 13"] = to_host3.replace("SA verification: success\n", ""), 0
        unrouted = runs["ib_acme -f i -d 198.51.100.1"][0]
        runs["ib_acme -f i -d 198.51.100.1"] = (
            unrouted.replace("Invalid argument", "Cannot assign requested address"),
            255,
        )
    return runs


def expected_reports(lab):
    """The runs above departed from the recorded ones, so C's tool says what the counts now are."""
    runs = {command: run for command, run in PARTS[0].items() if not re.search(" -d ", command)}
    counted = [command for command, (output, _) in runs.items() if "Error Count" in output]
    live = run_all(lab, [command.replace("ib_acme", C_ACME, 1) for command in counted])
    for command, run in zip(counted, live):
        if command != "ib_acme -P all":
            assert re.sub(r"\d+", "N", run[0]) == re.sub(r"\d+", "N", runs[command][0])
            runs[command] = run
    runs["ib_acme -P 2"] = second = runs["ib_acme -P s -f n -s host1"]
    first = runs["ib_acme -P 1"][0].removesuffix("return status 0x0\n")
    runs["ib_acme -P all"] = first + second[0].partition("\n")[2], 0
    for command in "ib_acme -P s -f n -s nobody", "ib_acme -e 3":
        runs[command] = failing(runs[command])
    options = "grep '^[^#]' /run/generated/ibacm_opts.cfg"
    runs[options] = runs[options][0].replace("sa_depth 1\n", ""), 0
    return runs


@pytest.mark.parametrize("daemon", ["c", "ours"])
def test_every_recorded_run_of_ib_acme(lab, daemon):
    start = getattr(lab, f"start_{daemon}")
    assert [len(part) for part in PARTS] == [47, 2, 1, 1]
    start("host1", BASE_OPTIONS, BLUE)
    check(lab, expected_paths(daemon))
    check(lab, expected_reports(lab))

    start("host1", BASE_OPTIONS + "server_mode loop\n")
    output, _ = over_tcp = PARTS[1]["ib_acme -S 127.0.0.1 -P"]
    # We follow the port file, and our daemon keeps its unix socket.
    found = over_tcp if daemon == "c" else (output.replace("127.0.0.1", SOCKET), 0)
    check(lab, {**PARTS[1], "ib_acme -P": found})

    pid = start("host1", BASE_OPTIONS)
    check(lab, PARTS[2])
    os.kill(pid, signal.SIGKILL)  # so that ours too leaves its socket behind, as in the recording
    wait_for(lambda: not is_running(pid))
    check(lab, PARTS[3])

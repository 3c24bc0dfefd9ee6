"""The classic flags, against scripted daemons. The lab compares them with C's recorded runs."""

import csv
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from ib_acme.cli import find_subcommand
from ib_acme.hosts.hostnames import addresses_of
from ib_acme.hosts.operands import read_operands
from ibacm import __version__
from tests.fake_daemons import RESOLVE, CDaemon, Daemon, Scripted, hang, refusing_port
from tests.waiting import wait_for

OK, FAILED = "return status 0x0\n", "return status 0xffffffff\n"
HEADING = (
    "svc,Error Count,Resolve Count,No Data,Addr Query Count,Addr Cache Count,"
    "Route Query Count,Route Cache Count\n"
)


def path_lines(lid):
    return (
        f"Path information\n  dgid: fe80::{lid:x}\n  sgid: fe80::b\n  dlid: {lid}\n  slid: 11\n"
        "  flow label: 0x0\n  hop limit: 0\n  tclass: 0\n  reversible: 1\n  pkey: 0xffff\n"
        "  sl: 0\n  mtu: 4\n  rate: 3\n  packet lifetime: 18\n"
    )


@pytest.fixture(params=[Daemon, CDaemon])
def daemon(request, start, run_folder):
    return start(request.param(run_folder / "ibacm-unix.sock"))


@pytest.mark.parametrize(
    ("command", "body"),
    [
        ("-fn -shost1 -dhost2", f"Destination: host2\nSource: host1\n{path_lines(12)}"),
        ("-f name -d host2", f"Destination: host2\nSource: host1\n{path_lines(12)}"),
        ("-d host2", f"Destination: host2\nSource: host1\n{path_lines(12)}"),
        ("-d known", f"Destination: 192.0.2.4\nSource: 192.0.2.1\n{path_lines(14)}"),
        ("-s me -d known", f"Destination: 192.0.2.4\nSource: 192.0.2.1\n{path_lines(14)}"),
        ("-s host1 -d known", f"Destination: 192.0.2.4\nSource: host1\n{path_lines(14)}"),
        ("-d 192.0.2.2 -C2", f"Destination: 192.0.2.2\n{path_lines(12)}"),
        ("-vd 12", f"Destination: 12\n{path_lines(12)}SA verification: success\n"),
        ("-fl -d [14,12]", f"Destination: 14\n{path_lines(14)}\nDestination: 12\n{path_lines(12)}"),
    ],
)
def test_resolving(acme, daemon, dns, command, body):
    dns.update(known=["192.0.2.4"], me=["192.0.2.1"], host1=["127.0.1.1"])
    assert acme(*command.split()) == (0, f"Service: {daemon.service}\n{body}\n{OK}", "")


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("-d nobody,host2", "ib_acm_resolve_name failed: Connection timed out"),
        ("-d uncached -c", "ib_acm_resolve_name failed: No data available"),
        ("-d 13 -v", "SA verification: failed No data available"),
        ("-d 65548", "ib_acm_resolve_path failed: Invalid argument"),
        ("-f l -d 12x", "ib_acm_resolve_path failed: Invalid argument"),
        ("-f i -s x -d 192.0.2.2", "inet_pton error on source address (x): 0x0"),
        ("-f g -d x\x1b", r"inet_pton error on dest address (x\x1b): 0x0"),
        ("-s 192.0.2.1 -d ::2", "source and destination address families don't match"),
        ("-e 3", " Endpoint 3 is not available"),
        ("-P s -f l -s 11", "Unsupported src_type 108"),
        ("-P s -f i -s x", "inet_pton error on src address (x): 0x0"),
        ("-P s -s nobody -e", "ib_acm_query_perf failed: Cannot assign requested address"),
    ],
)
def test_any_failure_shows_in_the_status(acme, daemon, command, line):
    status, output, errors = acme(*command.split())
    assert line in output.splitlines()
    assert (status, output[-len(FAILED) :], errors) == (255, FAILED, "")


def test_every_source_for_every_destination_n_times(acme, daemon):
    _, output, _ = acme("-s", "host1,host1-blue", "-d", "host[3,2]", "-C", 3)
    figures = [line.split()[1] for line in output.splitlines() if "dlid" in line or "pkey" in line]
    assert figures == ["13", "0xffff", "13", "0x8002", "12", "0xffff", "12", "0x8002"]
    assert sum(request[1] == RESOLVE for request in daemon.requests) == 12


def test_names_are_looked_up_even_with_no_thread_to_spare(dns, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    dns["node2"] = ["192.0.2.2"]
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert addresses_of(["node2", "unknown"], 5) == {"node2": "192.0.2.2"}


def test_a_node_set_is_pipelined(acme, start):
    daemon = start(Daemon())
    status, output, _ = acme("-S", daemon.service, "-d", "host[1-1000]")
    lids = [int(line.split()[1]) for line in output.splitlines() if "dlid" in line]
    assert (status, lids) == (0, list(range(11, 1011)))
    assert daemon.most_at_once > 100


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("-P", [f"1,20,3,4,5,6,{2**40}"]),
        ("-P 0", [f"1,20,3,4,5,6,{2**40}"]),
        ("-P2", ["2,2,2,2,2,2,2"]),
        ("-PALL", ["1,1,1,1,1,1,1", "2,2,2,2,2,2,2"]),
        ("-Ps -s host1-blue", ["1,1,1,1,1,1,1"]),
    ],
)
def test_counters(acme, daemon, command, rows):
    lines = "".join(f"{daemon.service},{row}\n" for row in rows)
    assert acme(*command.split()) == (0, HEADING + lines + OK, "")


def test_endpoints_are_counted_within_their_port(acme, daemon):
    daemon.endpoints = [(1, 0x8002, ["a"]), (1, 0xFFFF, ["b\x1b", "c"]), (2, 0x7FFF, ["d"])]
    rows = [line.split(",", 2)[2] for line in acme("-e")[1].splitlines()[1:-1]]
    assert rows == ["1,0x8002,1,ibacmp,a", "2,0x7fff,1,ibacmp,d", r"1,0xffff,2,ibacmp,b\x1b,c"]
    assert acme("-e1")[1].count("ibacmp") == 2


def test_several_services_share_a_heading_and_one_failure_counts(acme, start):
    first, second = start(Daemon()).service, start(CDaemon()).service
    with refusing_port() as closed:
        status, output, _ = acme("-S", f"{closed},{first},{second}", "-P1")
    assert status == 255
    assert output == (
        f"{closed},unable to contact service: Connection refused\n{HEADING}"
        f"{first},1,1,1,1,1,1,1\n{second},1,1,1,1,1,1,1\n{FAILED}"
    )


def test_statuses_when_there_is_no_daemon(acme, run_folder):
    line = "{},unable to contact service: {}\nreturn status {}\n".format
    missing = "No such file or directory"
    assert acme("-e") == (2, line(run_folder / "ibacm-unix.sock", missing, "0x2"), "")
    assert acme("-e", "-S", run_folder / "a b") == (2, line(run_folder / "a b", missing, "0x2"), "")
    assert acme("-e", "-Sx") == (254, line("x", "Name or service not known", "0xfffffffe"), "")
    assert acme("-e", "-Sx:y") == (255, line("x:y", "Invalid argument", "0xffffffff"), "")


def test_a_daemon_that_hangs(acme, start, run_folder):
    service = start(Scripted(hang, run_folder / "s")).service
    status, output, _ = acme("-S", service, "--timeout", 0.05, "-d", 12, "-P", "-e")
    assert (status, output.count(": Connection timed out\n")) == (255, 3)


def test_a_name_that_dns_never_answers_for_is_left_a_name(dns):
    never = threading.Event()
    dns["slow"] = lambda: never.wait() and ["192.0.2.9"]
    assert read_operands(["slow"], None, timeout=0.05) == [("n", "slow")]
    never.set()


def test_json(acme, daemon):
    status, output, _ = acme("--json", "-d", "host2,nobody", "-v", "-P", "all", "-e")
    found, failed, _, counters, _, endpoint = json.loads(output)
    assert status == 255
    assert (found["source"], found["verified"], found["error"]) == ("host1", True, None)
    assert {"dgid": "fe80::c", "dlid": 12, "mtu_bytes": 2048}.items() <= found["path"].items()
    assert (failed["destination"], failed["path"]) == ("nobody", None)
    assert (failed["error"]["type"], failed["error"]["errno"]) == ("ResolveTimeout", 110)
    assert (counters["endpoint"], counters["counters"]["route_cache"]) == (2, 2)
    assert (endpoint["service"], endpoint["guid"]) == (daemon.service, "0x0200000000000100")
    assert endpoint["addresses"] == ["192.0.2.1", "host1"]
    assert json.loads(acme("--json", "-P", "-S", "x")[1])[0]["service"] == "x"


def test_files_are_written_quietly_unless_asked(acme, tmp_path):
    assert acme("-O", "-D", tmp_path) == (0, "", "")
    said = f"Generating {tmp_path}/mine.cfg\n{OK}"
    assert acme("-Omine.cfg", f"-D{tmp_path}", "-V") == (0, said, "")
    assert {file.name for file in tmp_path.iterdir()} == {"ibacm_opts.cfg", "mine.cfg"}


@pytest.mark.parametrize(
    "command",
    [
        *("", "-x", "-d", "-v", "stauts", "-d a b", "-f x -d a", "-s a", "-P s", "-d a[1", "-e x"),
        *("-C x -d a", "-P --timeout 0", "-P --timeout nan", "-P a --watch -1", "-P a -d b"),
        *("-P a -S b", "-P col --watch 1", "-e --prometheus", "-P --json --prometheus", "-P1 -e2"),
    ],
)
def test_a_bad_command_line_prints_the_usage(acme, command):
    status, output, errors = acme(*command.split())
    assert (status, output[:11], errors[:6], errors.count("\n")) == (1, "usage: acme", "acme: ", 1)


@pytest.mark.parametrize(
    ("command", "index"),
    [
        ("status --json", 0),
        ("-j -dd resource show qp", 2),
        ("-d resource show qp", 1),
        ("-S status cache list", 2),
        ("-O opts.cfg check", 2),
        ("cache flush monitor", 0),
        ("-d monitor", None),
        ("-vd monitor -s status", None),
        ("-P cache --json", None),
    ],
)
def test_a_word_is_told_from_a_host_of_that_name(command, index):
    assert find_subcommand(command.split()) == index


def spawn(*argv, **keywords):
    command = [sys.executable, "-m", "ib_acme", *argv]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **keywords}
    return subprocess.Popen(command, text=True, **streams)


@pytest.mark.parametrize(
    ("flag", "text"), [("--version", f"acme {__version__}\n"), ("--help", "Examples:")]
)
def test_help_and_version(flag, text):
    process = spawn(flag)
    assert text in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.parametrize("task", [["-e", "-S"], ["--timeout", "100", "-P"]])
def test_an_interrupt_ends_it_quietly(start, task):
    daemon = start(Scripted(hang))
    process = spawn(
        *task, daemon.service, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for(lambda: daemon.requests)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(), process.returncode) == (("", ""), 130)


def test_a_closed_pipe_ends_it_quietly(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("-S", start(Daemon()).service, "-e", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 141)


def test_a_full_disk_is_one_line(start):
    with open("/dev/full", "w") as full:
        process = spawn("-S", start(Daemon()).service, "-e", stdout=full)
    (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, line) == (1, "acme: [Errno 28] No space left on device")


def test_a_closed_stream_does_not_disturb_the_other(start, run_folder):
    process = spawn("-S", start(Daemon()).service, "-e", preexec_fn=lambda: os.close(1))
    assert (process.communicate(), process.returncode) == (("", ""), 0)
    process = spawn("-P", str(run_folder / "missing"), preexec_fn=lambda: os.close(2))
    assert process.communicate()[0].splitlines()[1:] == [f"{run_folder}/missing,,,,,,,"]
    assert process.returncode == 1


def test_no_cell_of_any_csv_is_a_formula(acme, start, run_folder, monkeypatch):
    monkeypatch.chdir(run_folder)
    (run_folder / "=a").mkdir()
    daemon = start(Daemon(run_folder / "=a/s"))
    daemon.endpoints = [(1, 0xFFFF, ["=cmd|x,1", 'a"b', "c;@d", "plain"])]

    def rows(*flags):
        return list(csv.reader(acme(*flags)[1].splitlines()))

    service, *cells = rows("-S", "=a/s", "-e")[1]
    assert (service, cells[5:]) == ("'=a/s", ["'=cmd|x,1", 'a"b', r"c\x3b@d", "plain"])
    assert rows("-S", "=a/s", "-P")[1][0] == "'=a/s"
    assert rows("-S", "=a/gone", "-P")[0][0] == "'=a/gone"


def test_batches_print_as_one_list_and_keep_an_early_failure(acme, start, monkeypatch):
    argv = "-S", start(Daemon()).service, "-f", "n", "-d", "nobody,host[2-5]"
    whole = acme(*argv)
    monkeypatch.setattr("ib_acme.classic.resolve._BATCH", 2)
    assert acme(*argv) == whole
    assert (whole[0], whole[1].count("Path information")) == (255, 4)

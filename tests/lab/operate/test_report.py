"""`acme report` against OpenSM, with our daemon, the C one and none."""

import os
import platform
import re
import signal

import libacm
from ibacm import __version__
from tests.lab.operate.node import NOBODY, acme, acme_json, without
from tests.lab_driver import gid_of

PROBES = "SM and hardware probes"


def probes(sections):
    """Each one's verdict and text."""
    found = (re.fullmatch(r"ibsim0 port 1 +(\w+) +(.*?): (.*)", line) for line in sections[PROBES])
    return {each[2]: f"{each[1]} {each[3]}" for each in found}


def groups(lab):
    return set(re.findall(r"ff15:4001:\S+", lab.run("host1", "saquery", "-g").stdout))


def test_a_report_has_everything_and_leaves_the_daemon_in_its_group(lab):
    lab.start_ours("host1", "retries 1\n")
    lab.run("host1", "getroute", "192.0.2.2")
    with lab.path("host1", "log/ibacm.log").open("ab") as log:
        log.write(b"x" * 100_000 + b"\n\x1b[2J\xff the last line\n")
    before = groups(lab)
    result = acme(lab, "report", "--table")
    assert (result.returncode, result.stderr) == (0, "")
    head, *parts = re.split(r"\n\n== (.*) ==\n", result.stdout)
    assert "holds host names and addresses" in head.splitlines()[1]
    text = dict(zip(parts[::2], parts[1::2]))
    for section, expected in [
        ("Versions", f"running daemon: {__version__}"),
        ("Versions", f"kernel: {platform.release()}"),
        ("Versions", "python3-pyverbs "),
        ("Ports", f"GID {':'.join(['fe80', *['0000'] * 3, '0200', '0000', '0000', '0101'])}"),
        ("Options", "retries 1"),
        ("Status", "SM at LID 1"),
        ("Usage", "getroute"),
        ("Doctor", "All is well."),
        ("End of the log", "\\x1b[2J\\xff the last line"),
    ]:
        assert expected in text[section], (section, text[section])
    assert "Traceback" not in result.stdout and "xxx" not in result.stdout

    found = probes({PROBES: text[PROBES].splitlines()})
    assert [each.split()[0] for each in found.values()] == ["ok"] * 6, found
    assert found["both answers"] == "ok are equal"
    assert found["SM"].startswith("ok at LID 1, port GUID 0x")
    assert re.match(r"ok \d routes in .*; \d were asked for singly", found["table"])
    assert groups(lab) == before != set()
    with libacm.connect(lab.socket("host1")) as acm:
        assert acm.resolve("host2").dgid == gid_of("host2")


def test_with_no_daemon_or_a_stuck_one_or_the_c_one(lab):
    sections = acme_json(lab, "report")["sections"]
    assert any(line.startswith("BROKEN   daemon") for line in sections["Doctor"])
    assert [each.split()[0] for each in probes(sections).values()] == ["ok"] * 5

    pid = lab.start_ours("host1")
    os.kill(pid, signal.SIGSTOP)
    try:
        sections = acme_json(lab, "report", "--timeout", "0.3", wrapper=NOBODY)["sections"]
    finally:
        os.kill(pid, signal.SIGKILL)
    assert "has not answered" in sections["Status"][0]
    assert sections[PROBES] == ["left out, as they need root"]

    lab.start_c("host1")
    sections = acme_json(lab, "report")["sections"]
    assert "rdma-core's C one" in sections["Versions"][0]
    assert probes(sections)["multicast"].startswith("ok heard back")


def test_a_probe_that_fails_stops_no_other(lab):
    found = probes(acme_json(lab, "report", wrapper=without("net_raw"))["sections"])
    assert [each.split()[0] for each in found.values()] == [
        *["FAILED", "ok", "skipped", "ok", "FAILED"]
    ]
    lab("sa-ignores", "verbs")
    try:
        found = probes(acme_json(lab, "report")["sections"])
    finally:
        lab("sa-ignores", "nothing")
    assert found["SA over verbs"] == "FAILED the SA at LID 1 has not answered 2 tries"
    assert found["multicast"].startswith("ok heard back")

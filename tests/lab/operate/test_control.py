"""The control socket of a real daemon: credentials, files, systemd, and the C daemon."""

import re

import libacm
from ibacm.install.shipped import shipped_text
from tests.lab.operate.node import NOBODY, acme, acme_json
from tests.lab_driver import OUR_ACME, OUR_IBACM, gid_of
from tests.lab_observe import resolve
from tests.route_files import route_file
from tests.waiting import wait_for


def states(lab):
    return {entry["destination"]: entry["state"] for entry in acme_json(lab, "cache", "list")}


def test_a_user_may_look_and_warm_and_root_may_change(lab):
    pid = lab.start_ours("host1")
    assert acme_json(lab, "cache", "warm", "host[1-2]", wrapper=NOBODY)["warmed"] == 2
    assert acme_json(lab, "status", wrapper=NOBODY)["pid"] == pid
    for command in ["cache", "flush"], ["reload"]:
        result = acme(lab, *command, wrapper=NOBODY)
        assert (result.returncode, "only root" in result.stderr) == (4, True)
    (entry,) = acme_json(lab, "cache", "list", "host2", wrapper=NOBODY)
    assert (entry["destination"], entry["path"]["dlid"]) == ("192.0.2.2", 12)
    assert acme_json(lab, "cache", "flush", "host2")["flushed"] == 1
    lab("stop", "host1")
    assert not lab.path("host1", "run/ibacm-control.sock").exists()


def test_a_reload_reads_all_four_files_and_keeps_clients_and_entries(lab):
    lab.start_ours("host1")
    etc = lab.path("host1", "etc")
    with libacm.connect(lab.socket("host1")) as client:
        client.resolve("host2")
        (etc / "ibacm_hosts.data").write_text(f"listed {gid_of('host3')}\n")
        (etc / "ibacm_route.data").write_text(route_file(lid=12))
        options = "route_preload opensm_full_v1\naddr_preload acm_hosts\nlog_level 0\n"
        lab.configure("host1", f"{options}min_mtu 1024\ntimeout 2s\n", "alias ibsim0 1 default\n")
        result = acme(lab, "reload")
        assert result.returncode == 0
        assert re.match(r"warning: /etc/rdma/ibacm_opts.cfg:\d+: timeout cannot be", result.stdout)
        assert result.stdout.endswith("needs a restart: min_mtu 1024\n")
        assert "`acme restart`" in result.stderr
        expected = {"host2": "READY", "alias": "READY", "listed": "ADDR_RESOLVED", "12": "READY"}
        assert states(lab).items() >= expected.items()
        assert acme_json(lab, "status")["clients"] == 1

        lab.configure("host1", f"{options}retries 9\n", "second ibsim0 1 default\n")
        for name in "addr.cfg", "opts.cfg", "hosts.data", "route.data":
            away = (etc / f"ibacm_{name}").rename(etc / "away")
            result = acme(lab, "reload")
            away.rename(etc / f"ibacm_{name}")
            assert result.returncode == 1
            assert re.search(f"ibacm_{name}.*cannot be read.*nothing has changed", result.stderr)
        assert "retries 9" not in acme_json(lab, "status")["options"]
        assert states(lab).items() >= expected.items()

    acme(lab, "cache", "flush")  # which log_level 1 would log
    (etc / "ibacm_route.data").write_text(route_file(lid=12)[:100])
    assert "ibacm_route.data" in acme_json(lab, "reload")["problems"][0]
    lab.wait_for_log("host1", "reloaded: retries 9")
    assert "flushed" not in lab.log("host1")


def test_a_reload_moves_a_listed_name_that_was_heard_elsewhere(lab):
    hosts = lab.path("host1", "etc/ibacm_hosts.data")
    hosts.write_text("")
    lab.start_c("host2", addresses="store ibsim0 1 default\n")
    lab.start_ours("host1", "addr_preload acm_hosts\n")
    assert resolve(lab, "host1", "store").dlid == 12
    lab.start_c("host2")
    hosts.write_text(f"store {gid_of('host3')}\n")
    assert acme(lab, "reload").returncode == 0
    assert resolve(lab, "host1", "store").dlid == 13


def test_under_systemd_a_word_starts_the_daemon_and_exec_reload_works(lab):
    unit = shipped_text("systemd/ibacm.service")
    capabilities = "".join(f",+{name.lower()}" for name in re.findall(r"CAP_(\w+)", unit))
    confined = "setpriv", f"--bounding-set=-all{capabilities}"
    activate = "systemd-socket-activate", "-l", "/run/ibacm-unix.sock", "-E", "LD_PRELOAD"
    lab.start("host1", *activate, *confined, OUR_IBACM, "--systemd")
    wait_for(lambda: "Listening on" in lab.log("host1", "console.log"))
    assert acme_json(lab, "status")["under_systemd"]
    lab.configure("host1", "retries 5\n")
    arguments = re.search(r"ExecReload=\S+ (.*)", unit)[1].split()
    assert "now in force: retries 5" in lab.run("host1", *confined, OUR_ACME, *arguments).stdout


def test_against_the_c_daemon_each_word_says_that_it_needs_ours(lab):
    lab.start_c("host1")
    for command in "status", "cache list", "cache flush", "cache warm host2", "reload", "metrics":
        result = acme(lab, *command.split())
        assert (result.returncode, result.stdout) == (3, "")
        assert "needs the Python ibacm" in result.stderr
    assert acme(lab, "-f", "n", "-d", "host2").returncode == 0

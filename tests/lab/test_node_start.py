"""What a daemon finds as it starts: no pyverbs, no host name yet, or peers that remember it."""

import json

import pytest

import libacm
from tests.lab_driver import C_ACME, OUR_ACME, OUR_IBACM, lid_of
from tests.waiting import wait_for


def status(lab, host):
    return json.loads(lab.run(host, OUR_ACME, "status", "--json").stdout)


def test_without_pyverbs_it_stays_up_declines_and_says_why(lab, tmp_path):
    (tmp_path / "pyverbs.py").write_text("raise ImportError('hidden')")
    hidden = "env", f"PYTHONPATH={tmp_path}"
    lab.start_ours("host1", groups=0, wrapper=hidden)
    assert "cannot load pyverbs" in lab.wait_for_log("host1", "cannot use")
    with libacm.Client(lab.socket("host1")) as client, pytest.raises(libacm.AcmError):
        client.resolve(libacm.Lid(12))
    dry_run = lab.run("host1", *hidden, OUR_IBACM, "--dry-run", check=False)
    assert (dry_run.returncode, "cannot load pyverbs" in dry_run.stdout) == (1, True)
    # It serves no port, so a restart loses nothing.
    (problem,) = json.loads(lab.run("host1", OUR_ACME, "restart", "--json").stdout)["problems"]
    assert "every request will be declined: cannot load pyverbs" in problem


def test_a_c_peer_answers_the_first_try_after_we_announced_and_restarted(lab):
    lab.start_c("host2")
    lab.start_ours("host1", announce=True)
    wait_for(lambda: multicasts(lab) >= len(status(lab, "host1")["endpoints"][0]["addresses"]))
    for _ in range(2):
        lab.start_ours("host1", announce=True)
        with libacm.Client(lab.socket("host1")) as client:
            assert client.resolve("host2").dlid == lid_of("host2")
        assert status(lab, "host1")["retries"]["address"] == 0


def multicasts(lab):
    return sum(each.get("dlid", 0) >= 0xC000 for each in lab.trace())


def test_it_never_claims_localhost_and_follows_the_host_name(lab):
    def names():
        (endpoint,) = status(lab, "host1")["endpoints"]
        return endpoint["addresses"][2:]  # after those of IPoIB

    lab.start_c("host2")
    lab.path("host1", "etc/ibacm_addr.cfg").unlink()
    lab.run("host1", "hostname", "localhost")
    lab.start("host1", OUR_IBACM, "-P")
    lab.wait_for_log("host1", "serving on")
    assert names() == []
    for name in "first", "second":
        lab.run("host1", "hostname", f"{name}.example.org")
        wait_for(lambda name=name: names() == [name, f"{name}-1"])
    lab.wait_for_joins(host1=1)
    assert "dlid: 11" in lab.run("host2", C_ACME, "-f", "n", "-s", "host2", "-d", "second").stdout

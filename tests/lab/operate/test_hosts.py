"""`acme hosts` and `acme cache warm` against OpenSM, on a cluster with a management Ethernet."""

import pytest

from tests.lab.operate.node import NOBODY, acme, acme_json
from tests.lab_driver import Lab, gid_of, show_logs


@pytest.fixture(scope="module")
def cluster():
    with Lab("--hosts", "3", "--passive", "40", "--ethernet", trace=False) as lab:
        yield lab
        show_logs(lab)


def test_hosts_needs_no_daemon_and_its_file_resolves_hosts_that_run_none(cluster):
    cluster("stop", "host1")
    direct = acme(cluster, "hosts", "--name", "{}-ib")
    assert direct.returncode == 0, direct
    lines = dict(line.split() for line in direct.stdout.splitlines())
    assert lines["host3"] == lines["192.0.2.3"] == gid_of("host3")
    assert [name for name in lines if "node" in name] == [f"node{n:04}" for n in range(1, 41)]
    assert "no IP address of its own for node[0001-0040]-ib" in direct.stderr

    cluster.path("host1", "etc/ibacm_hosts.data").write_text(direct.stdout)
    cluster.start_ours("host1", "addr_preload acm_hosts\n")
    assert acme(cluster, "hosts", "--name", "{}-ib").stdout == direct.stdout
    assert acme(cluster, "hosts", wrapper=NOBODY).returncode == 4
    assert acme_json(cluster, "cache", "warm", "-f", "n", "node[0001-0040],host3")["warmed"] == 41


def test_warm_reaches_ethernet_names_through_the_template(cluster):
    cluster.start_ours("host1")
    cluster.start_c("host2")
    plain = acme(cluster, "cache", "warm", "host[1-2]", wrapper=NOBODY)
    assert plain.stdout.startswith("warmed 0 of 2") and "--name '{}-ib'" in plain.stdout
    warmed = acme_json(cluster, "cache", "warm", "--name", "{}-ib", "host[1-2]", wrapper=NOBODY)
    assert warmed["warmed"] == 2
    queries = acme_json(cluster, "status")["counters"]["route_query"]
    cluster.run("host1", "getroute", "192.0.2.2")
    assert acme_json(cluster, "status")["counters"]["route_query"] == queries

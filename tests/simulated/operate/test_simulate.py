"""The subcommands against `ibacm --simulate`."""

import json
import subprocess
import sys

import pytest

from ib_acme import cli
from tests.fake_daemons import reserved_port


@pytest.fixture(scope="module")
def simulation():
    with reserved_port("127.61.25.1") as port:
        command = sys.executable, "-X", "importtime", "-m", "ibacm", "--simulate", "3"
        with subprocess.Popen(
            [*command, "--port", str(port)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                imports = ""
                while (line := process.stdout.readline()).startswith("import time:"):
                    imports += line
                yield port, line, imports
            finally:
                process.terminate()


def test_the_banner_says_how_to_reach_it(simulation, capsys):
    port, banner, _ = simulation
    for command in banner.partition("Try: ")[2].split(";"):
        assert cli.main(command.split()[1:]) == 0
    assert f"listeners  127.61.25.1:{port}\n" in capsys.readouterr().out


def test_prometheus_client_is_not_imported_unless_used(simulation):
    assert "ibacm.admin.server" in simulation[2]
    assert "prometheus" not in simulation[2]


def test_every_subcommand_works_and_each_host_has_its_own_cache(simulation, capsys, monkeypatch):
    port = simulation[0]
    monkeypatch.setenv("IBACM_SERVICE", f"127.61.25.2:{port}")

    def acme(command):
        assert cli.main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert acme("cache warm host[1-3]")["warmed"] == 3
    assert acme("status")["endpoints"][0]["lid"] == 12
    assert acme("cache list host3")[0]["path"]["slid"] == 12
    assert acme("doctor host3")["links"][-1]["detail"] == "agrees with the SA's"
    assert acme("reload")["changed"] == []
    assert acme("metrics")[0] == {"name": "ibacm_up", "labels": {}, "value": 1}
    assert acme("cache flush host3")["flushed"] == 1
    assert acme("cache list host3") == []
    assert len(acme(f"cache list host2 -S 127.61.25.3:{port}")) == 1


@pytest.mark.parametrize("subcommand", ["status", "doctor"])
def test_a_host_that_is_not_simulated_is_an_error(simulation, subcommand, capsys):
    assert cli.main([subcommand, "-S", f"127.61.25.4:{simulation[0]}"]) == 3
    assert "no host at that address" in capsys.readouterr().err


def test_hosts_can_have_rails_on_several_subnets(capsys):
    with reserved_port("127.61.25.1") as port:
        command = [sys.executable, "-m", "ibacm", "--simulate", "2", "--rails", "8,1"]
        with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                assert cli.main(["status", "-S", f"127.61.25.2:{port}", "--json"]) == 0
            finally:
                process.terminate()
    lids = [each["lid"] for each in json.loads(capsys.readouterr().out)["endpoints"]]
    assert lids[::-1] == [*range(12, 12_000, 1500), 12]

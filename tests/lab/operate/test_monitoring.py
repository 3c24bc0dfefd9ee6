"""The dashboard's queries and the alert for a dead SM, in a Prometheus that scrapes three nodes."""

import json
import re

import pytest

from ibacm.install.shipped import SHIPPED
from tests.lab.operate.node import NO_ADAPTER
from tests.lab_driver import OUR_ACME, Lab, show_logs
from tests.waiting import wait_for

HOSTS = "host1", "host2", "host3"
OPTIONS = "metrics_listen :9125\ntimeout 1000\nretries 1\n"
URL = "http://127.0.0.1:9090"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    rules = (SHIPPED / "prometheus/ibacm-alerts.yml").read_text()
    (folder / "rules.yml").write_text(rules.replace("for: 3m", "for: 1s"))
    targets = [{"targets": [f"{host}:9125" for host in HOSTS]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "ibacm", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with Lab("--hosts", "4", "--ethernet", trace=False) as lab:
        lab.start(
            "host4",
            *(*NO_ADAPTER, "prometheus", f"--config.file={folder}/prometheus.yml"),
            *(f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:9090"),
        )
        for host in HOSTS:
            lab.start_ours(host, OPTIONS)
        wait_for(lambda: values(lab, "sum(ibacm_up)") == [3], timeout=120)
        yield lab
        show_logs(lab)


def query(lab, expression):
    command = *NO_ADAPTER, "promtool", "query", "instant", "-o", "json", URL, expression
    result = lab.run("host4", *command, check=False)
    assert "bad_data" not in result.stdout and "execution" not in result.stdout, expression
    return json.loads(result.stdout) if result.returncode == 0 else []


def values(lab, expression):
    return [float(sample["value"][1]) for sample in query(lab, expression)]


def acme(lab, host, *arguments):
    return lab.run(host, OUR_ACME, *arguments, check=False).returncode


def test_every_query_of_the_dashboard_gives_data(fleet):
    assert acme(fleet, "host1", "-f", "n", "-d", "host2", "-C", "4") == 0
    assert acme(fleet, "host1", "-f", "n", "-d", "nobody") != 0
    assert acme(fleet, "host2", "cache", "fetch") == 0
    dashboard = json.loads((SHIPPED / "grafana/ibacm-dashboard.json").read_text())
    node = dashboard["templating"]["list"][1]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", node["query"]).groups()
    assert len({sample["metric"][label] for sample in query(fleet, metric)}) == 3

    def shown(target):
        expression = target["expr"].replace("$instance", node["allValue"])
        samples = query(fleet, re.sub(r"\$__(rate_interval|range)", "10m", expression))
        legend = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        assert all(name in sample["metric"] for sample in samples for name in legend)
        return [sample for sample in samples if sample["value"][1] != "NaN"]

    panels = {
        panel["title"]: [
            wait_for(lambda target=target: shown(target), what=target["expr"])
            for target in panel["targets"]
        ]
        for panel in dashboard["panels"]
    }
    assert [each["metric"] for each in panels["Failing nodes"][0]] == [{"instance": "host1:9125"}]
    assert panels["Age of tables and preload files"][0][0]["metric"] == {"kind": "table"}
    assert 0 < float(panels["Hit rate"][0][0]["value"][1]) <= 1
    assert panels["Daemons up"][0][0]["value"][1] == "3"
    assert panels["Daemons down"][0][0]["value"][1] == "0"


def test_a_dead_sm_raises_one_alert_until_it_is_back(fleet):
    def firing():
        return [each["metric"] for each in query(fleet, 'ALERTS{alertstate="firing"}')]

    wait_for(lambda: firing() == [])
    fleet("sm", "stop")
    assert acme(fleet, "host1", "-f", "l", "-d", "14") != 0
    # A lookup by name checks the SA before it times out. host2 stays quiet.
    assert acme(fleet, "host3", "-f", "n", "-d", "nobody") != 0
    wait_for(lambda: values(fleet, "count(ibacm:sa_stalled)") == [2])
    assert wait_for(firing) == [
        {
            "__name__": "ALERTS",
            "alertname": "IbacmSaNotAnswering",
            "alertstate": "firing",
            "severity": "critical",
        }
    ]
    fleet("sm", "start")
    wait_for(lambda: firing() == [])
    wait_for(lambda: len(values(fleet, "changes(ibacm_port_events_total[10m]) > 0")) == 3)
    assert sorted(values(fleet, "ibacm_port_lid")) == [11, 12, 13]
    assert values(fleet, "ibacm_port_sm_lid") == [1, 1, 1]

"""The metrics and the sample alerts, judged by Prometheus itself."""

import json
import re
import subprocess
from pathlib import Path

from ibacm.install.shipped import SHIPPED
from tests.lab.operate.node import NO_ADAPTER, acme, acme_json
from tests.waiting import wait_for

ALERTS = SHIPPED / "prometheus/ibacm-alerts.yml"


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_prometheus_scrapes_the_daemon_and_promtool_finds_no_fault(lab, tmp_path):
    lab.start_ours("host1", "metrics_listen localhost:9125\n")
    lab.run("host1", "getroute", "192.0.2.2")
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [
            {"job_name": "ibacm", "static_configs": [{"targets": ["127.0.0.1:9125"]}]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    lab.start(
        "host1",
        *(*NO_ADAPTER, "prometheus", f"--config.file={tmp_path}/prometheus.yml"),
        *(f"--storage.tsdb.path={tmp_path}/data", "--web.listen-address=127.0.0.1:9090"),
    )

    text = acme(lab, "metrics").stdout
    assert promtool("check", "metrics", text=text) == ""
    exported = set(re.findall(r"(?m)^(?:# TYPE )?(ibacm_\w+)", text))
    assert set(re.findall(r"ibacm_\w+", ALERTS.read_text())) <= exported
    documented = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", text) if name not in documented] == []

    def query(expression):
        command = *NO_ADAPTER, "promtool", "query", "instant", "http://127.0.0.1:9090", expression
        return re.findall(r"=> (\S+)", lab.run("host1", *command, check=False).stdout)

    series = 'ibacm_route_query_total{device="ibsim0",port="1",pkey="0xffff"}'
    assert wait_for(lambda: query(series), timeout=120) == ["1"]
    assert query('ibacm_lookup_duration_seconds_count{outcome="found"}') == ["1"]


def test_it_is_off_by_default_and_a_bad_address_costs_only_the_metrics(lab):
    for options in "", "metrics_listen 198.51.100.1:9125\n":
        lab.start_ours("host1", options)
        assert acme_json(lab, "status")["metrics_listeners"] == []
        assert lab.run("host1", "ss", "-Hltn").stdout == ""
    assert "metrics_listen: cannot listen on TCP port 9125" in lab.final_log("host1")


def test_each_alert_fires_for_its_fault_and_for_nothing_else():
    assert "SUCCESS" in promtool("check", "rules", ALERTS)
    assert "SUCCESS" in promtool("test", "rules", Path(__file__).with_name("alert_cases.yml"))

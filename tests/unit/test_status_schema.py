"""The status of an older or a newer daemon is read, and a malformed one is refused."""

import json
from pathlib import Path

import pytest

from ibacm.admin.metrics import exposition, metrics_of
from ibacm.admin.schema import Status, from_json, to_json


@pytest.fixture
def released():
    return json.loads((Path(__file__).parents[2] / "fixtures/status-0.1.0.json").read_text())


def test_what_an_older_daemon_does_not_report_is_not_made_up(released):
    status = from_json(Status, released)
    assert status.endpoints[0].name == "ibsim0 port 1 P_Key 0xffff"
    assert status.endpoints[0].group.mlid == 0xC000
    assert status.counters.no_data == 1
    assert (status.restarts, status.ports[0].events, status.endpoints[0].sources) == (
        None,
        None,
        [],
    )
    metrics = exposition(metrics_of(status)).decode().splitlines()
    assert "ibacm_up 1.0" in metrics
    assert not [line for line in metrics if line.startswith(("ibacm_restarts", "ibacm_port_ev"))]


def test_a_status_survives_json(released):
    status = from_json(Status, released)
    assert from_json(Status, json.loads(json.dumps(to_json(status)))) == status


def test_what_a_newer_daemon_adds_is_ignored(released):
    before = from_json(Status, released)
    for part in released, released["counters"], released["ports"][0], released["endpoints"][0]:
        part["new"] = {"key": [1]}
    assert from_json(Status, released) == before


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pid", "7"),
        ("pid", 1.5),
        ("version", None),
        ("uptime_seconds", float("nan")),
        ("uptime_seconds", 10**400),
        ("listeners", "one"),
        ("ports", [{}]),
        ("ports", [[]]),
        ("drops", {"malformed": "many"}),
        ("counters", {"resolve": 1}),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_status_is_refused_with_its_key(released, key, value):
    with pytest.raises(ValueError, match=f"^Status.{key} "):
        from_json(Status, {**released, key: value})

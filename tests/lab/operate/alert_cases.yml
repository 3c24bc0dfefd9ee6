# For `promtool test rules`. Each instance is named after its fault; `well` has none, and `blip`
# only some that pass or are too small.
rule_files: [../../../etc/prometheus/ibacm-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ibacm",instance="well"}', values: 1x30}
      - {series: 'up{job="ibacm",instance="down"}', values: 0x30}
      - {series: 'up{job="ibacm",instance="blip"}', values: 1x29 0}
      - {series: 'up{job="other",instance="well"}', values: 0x30}
      - {series: 'ibacm_up{instance="well"}', values: 1x30}
      - {series: 'ibacm_up{instance="poller",host="node7"}', values: 0x30}
      - {series: 'ibacm_endpoints{instance="well"}', values: 1x30}
      - {series: 'ibacm_endpoints{instance="unplugged"}', values: 0x30}
      - {series: 'ibacm_group_joined{instance="well"}', values: 1x30}
      - {series: 'ibacm_group_joined{instance="outside"}', values: 0x30}
      - {series: 'ibacm_timeouts_total{instance="well",stage="route"}', values: 7x30}
      - {series: 'ibacm_timeouts_total{instance="well",stage="address"}', values: 0+1x30}
      - {series: 'ibacm_timeouts_total{instance="blip",stage="route"}', values: 0x27 5x2}
      - {series: 'ibacm_restarts_total{instance="blip"}', values: 0x30}
      - {series: 'ibacm_restarts_total{instance="unheard"}', values: 0x30}
      - series: 'ibacm_port_sa_timeout_time_seconds{instance="unheard",device="a",port="1"}'
        values: 0+60x30
      - series: 'ibacm_port_sa_answer_time_seconds{instance="well",device="a",port="1"}'
        values: 1+60x30
      - {series: 'ibacm_start_time_seconds{instance="blip"}', values: 1x20 2x10}
      - {series: 'ibacm_start_time_seconds{instance="crashing"}', values: 0+60x30}
      - {series: 'ibacm_address_conflicts{instance="well"}', values: 0x30}
      - {series: 'ibacm_address_conflicts{instance="twin"}', values: 1x30}
      - {series: 'ibacm_timeouts_total{instance="unheard",stage="route"}', values: 0+1x30}
      - {series: 'ibacm_stale_answers_total{instance="well"}', values: 3x30}
      - {series: 'ibacm_stale_answers_total{instance="stale"}', values: 0+1x30}
      - {series: 'ibacm_daemon_resolve_total{instance="well"}', values: 0+6000x30}
      - {series: 'ibacm_daemon_error_total{instance="well"}', values: 0+60x30}
      - {series: 'ibacm_daemon_resolve_total{instance="blip"}', values: 0+1x30}
      - {series: 'ibacm_daemon_error_total{instance="blip"}', values: 0+1x30}
      - {series: 'ibacm_daemon_resolve_total{instance="failing"}', values: 0+600x30}
      - {series: 'ibacm_daemon_error_total{instance="failing"}', values: 0+120x30}
      - series: 'ibacm_lookup_duration_seconds_bucket{instance="well",outcome="found",le="1.0"}'
        values: 0+10x30
      - series: 'ibacm_lookup_duration_seconds_bucket{instance="well",outcome="found",le="+Inf"}'
        values: 0+10x30
      - series: 'ibacm_lookup_duration_seconds_bucket{instance="slow",outcome="found",le="1.0"}'
        values: 0+5x30
      - series: 'ibacm_lookup_duration_seconds_bucket{instance="slow",outcome="found",le="2.5"}'
        values: 0+10x30
      - series: 'ibacm_lookup_duration_seconds_bucket{instance="slow",outcome="found",le="+Inf"}'
        values: 0+10x30
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="IbacmDown",instance="down"}', value: 1}
          - {labels: '{alertname="IbacmDown",instance="poller"}', value: 1}
          - {labels: '{alertname="IbacmNoEndpoint",instance="unplugged"}', value: 1}
          - {labels: '{alertname="IbacmNotInGroup",instance="outside"}', value: 1}
          - {labels: '{alertname="IbacmSaTimeouts",instance="unheard"}', value: 1}
          - {labels: '{alertname="IbacmRestarting",instance="crashing"}', value: 1}
          - {labels: '{alertname="IbacmAddressConflict",instance="twin"}', value: 1}
          - {labels: '{alertname="IbacmStaleAnswers",instance="stale"}', value: 1}
          - {labels: '{alertname="IbacmManyErrors",instance="failing"}', value: 1}
          - {labels: '{alertname="IbacmSlowLookups",instance="slow"}', value: 1}
    alert_rule_test:
      - alertname: IbacmDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: ibacm, instance: down}
            exp_annotations:
              summary: ibacm does not answer on down
              description: Jobs there get no cached paths. Run `acme doctor` on the node.
          - exp_labels: {severity: critical, instance: poller, host: node7}
            exp_annotations:
              summary: ibacm does not answer on node7
              description: Jobs there get no cached paths. Run `acme doctor` on the node.

  # The SM of rail a dies at 5m, and is back at 25m. n1 stalls once and its job gives up, n2 keeps
  # trying, n3 needs nothing, and n4 boots meanwhile. Rail b works throughout.
  - interval: 1m
    input_series:
      - series: 'ibacm_port_sa_timeout_time_seconds{instance="n1",device="a",port="1"}'
        values: 0x5 330x34
      - series: 'ibacm_port_sa_timeout_time_seconds{instance="n2",device="a",port="1"}'
        values: 0x5 350+60x18 1430x15
      - series: 'ibacm_port_sa_timeout_time_seconds{instance="n3",device="a",port="1"}'
        values: 0x40
      - series: 'ibacm_port_sa_answer_time_seconds{instance="n1",device="a",port="1"}'
        values: 10x40
      - series: 'ibacm_port_sa_answer_time_seconds{instance="n2",device="a",port="1"}'
        values: 20x24 1490x15
      - series: 'ibacm_port_sa_answer_time_seconds{instance="n3",device="b",port="1"}'
        values: 0+60x40
      - {series: 'ibacm_restarts_total{instance="n2"}', values: 0x40}
      - {series: 'ibacm_timeouts_total{instance="n2",stage="route"}', values: 0x5 9+9x18 171x15}
      - {series: 'ibacm_stale_answers_total{instance="n2"}', values: 0x5 9+9x18 171x15}
      - {series: 'ibacm_daemon_error_total{instance="n2"}', values: 0x5 9+9x18 171x15}
      - {series: 'ibacm_daemon_resolve_total{instance="n2"}', values: 0x5 9+9x18 171x15}
      - {series: 'ibacm_group_joined{instance="n2"}', values: 1x5 0x18 1x15}
      - {series: 'ibacm_endpoints{instance="n4"}', values: _x10 0x14 1x15}
    promql_expr_test:
      - expr: group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[40m]))
        eval_time: 40m
        exp_samples: [{labels: '{alertname="IbacmSaNotAnswering"}', value: 1}]
    alert_rule_test:
      - alertname: IbacmSaNotAnswering
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The subnet manager does not answer; nodes stalled: 2"
              description: >-
                It is down or overloaded. Run `sminfo`. `ibacm:sa_stalled` lists the nodes.
      - {alertname: IbacmSaNotAnswering, eval_time: 26m, exp_alerts: []}

  # The same on daemons of version 0.1.0.
  - interval: 1m
    input_series:
      - {series: 'ibacm_timeouts_total{instance="n1",stage="route"}', values: 0+9x30}
      - {series: 'ibacm_timeouts_total{instance="n2",stage="route"}', values: 0+9x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="IbacmSaNotAnswering"}', value: 1}]

  # Rail b: n1's port dies, n2's adapter vanishes, and n3's was dead from the start. Port 2 was
  # never cabled. `dark` has lost every port, which is another alert.
  - interval: 1m
    input_series:
      - {series: 'ibacm_port_active{instance="n1",device="b",port="1"}', values: 1x9 0x20}
      - {series: 'ibacm_port_active{instance="n2",device="b",port="1"}', values: 1x9 stale}
      - {series: 'ibacm_port_active{instance="n3",device="b",port="1"}', values: 0x30}
      - {series: 'ibacm_port_active{instance="n4",device="b",port="1"}', values: 1x30}
      - {series: 'ibacm_port_active{instance="n5",device="b",port="1"}', values: 1x30}
      - {series: 'ibacm_port_active{instance="n6",device="b",port="1"}', values: 1x30}
      - {series: 'ibacm_port_active{instance="n1",device="a",port="1"}', values: 1x30}
      - {series: 'ibacm_port_active{instance="n1",device="a",port="2"}', values: 0x30}
      - {series: 'ibacm_port_active{instance="dark",device="a",port="1"}', values: 1x9 0x20}
      - {series: 'ibacm_endpoints{instance="n1"}', values: 2x9 1x20}
      - {series: 'ibacm_endpoints{instance="n2"}', values: 2x9 1x20}
      - {series: 'ibacm_endpoints{instance="n3"}', values: 1x30}
      - {series: 'ibacm_endpoints{instance="n4"}', values: 2x30}
      - {series: 'ibacm_endpoints{instance="dark"}', values: 1x9 0x20}
    alert_rule_test:
      - alertname: IbacmRailDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, device: b, port: "1"}
            exp_annotations:
              summary: b port 1 is down on n1 n2 n3
              description: Their other ports still work. Check the cables and the switch.

  # A table may take its time, but not for ever.
  - interval: 1m
    input_series:
      - {series: 'ibacm_source_loaded{instance="n1",kind="table"}', values: 0x130}
      - {series: 'ibacm_source_loaded{instance="n2",kind="table"}', values: 0x130}
      - {series: 'ibacm_source_loaded{instance="n3",kind="table"}', values: 0x39 1x90}
    alert_rule_test:
      - {alertname: IbacmSourceMissing, eval_time: 1h, exp_alerts: []}
      - alertname: IbacmSourceMissing
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning, kind: table}
            exp_annotations:
              summary: "Endpoints that lack their table: 2"
              description: Their jobs ask the fabric for each peer. See `acme status` on one of them.

  # Mismatches make one alert, which ends by itself. A peer that has left makes none.
  - interval: 1m
    input_series:
      - {series: 'ibacm_audit_mismatches_total{instance="n1",device="a"}', values: 0x9 1x50}
      - {series: 'ibacm_audit_mismatches_total{instance="n1",device="b"}', values: 0x9 1x50}
      - {series: 'ibacm_audit_mismatches_total{instance="n2",device="a"}', values: 0x9 1x50}
      - {series: 'ibacm_audit_mismatches_total{instance="n3",device="a"}', values: 0x60}
      - {series: 'ibacm_audit_changed_peers_total{instance="n3",device="a"}', values: 0+1x60}
    alert_rule_test:
      - alertname: IbacmAuditMismatch
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Nodes whose cached paths differed from the SA's: 2"
              description: If the SM's configuration has changed, run `acme cache recheck` on all nodes.
      - {alertname: IbacmAuditMismatch, eval_time: 50m, exp_alerts: []}

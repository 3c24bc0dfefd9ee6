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
          - {labels: '{alertname="IbacmSaNotAnswering",instance="unheard"}', value: 1}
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

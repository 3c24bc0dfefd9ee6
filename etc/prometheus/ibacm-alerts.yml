# Written by `ibacm --install-files`, which may replace it. Edit a copy.
#
# Sample alerts. Name the copy under rule_files in prometheus.yml. IbacmDown expects the scrape job
# for metrics_listen to be called ibacm; the thresholds are starting points.

groups:
  - name: ibacm
    rules:
      - alert: IbacmDown
        expr: up{job="ibacm"} == 0 or ibacm_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ibacm does not answer on {{ or $labels.host $labels.instance }}"
          description: Jobs there get no cached paths. Run `acme doctor` on the node.

      - alert: IbacmNoEndpoint
        expr: ibacm_endpoints == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "ibacm has no active port with an address on {{ $labels.instance }}"
          description: Nothing resolves there. Run `acme doctor` on the node.

      - alert: IbacmNotInGroup
        expr: ibacm_group_joined == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not in the multicast group of {{ $labels.pkey }}"
          description: It can neither ask peers nor answer them. Run `acme doctor` on the node.

      - alert: IbacmSaNotAnswering
        expr: increase(ibacm_timeouts_total{stage="route"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Queries from {{ $labels.instance }} to the SA keep timing out"
          description: If many nodes say so, the subnet manager is down or overloaded.

      - alert: IbacmStaleAnswers
        expr: increase(ibacm_stale_answers_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves paths that the SA has not confirmed"
          description: See the SUSPECT entries of `acme cache list`, and the subnet manager.

      - alert: IbacmManyErrors
        expr: >
          rate(ibacm_daemon_error_total[5m]) / rate(ibacm_daemon_resolve_total[5m]) > 0.1
          and rate(ibacm_daemon_error_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the requests fail on {{ $labels.instance }}"
          description: The last errors are in `acme status`.

      - alert: IbacmSlowLookups
        expr: >
          histogram_quantile(0.9, rate(ibacm_lookup_duration_seconds_bucket{outcome="found"}[5m]))
          > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the lookups take over a second on {{ $labels.instance }}"
          description: Look for retries in `acme status`, and warm the cache in the job prolog.

# Written by `ibacm --install-files`, which may replace it. Edit a copy.
#
# Sample alerts. Name the copy under rule_files in prometheus.yml. IbacmDown expects the scrape job
# for metrics_listen to be called ibacm; the thresholds are starting points.

groups:
  - name: ibacm
    rules:
      # A dead SM stalls only the nodes that miss their caches, so the quiet ones prove nothing.
      # A node counts as stalled for an hour after a query times out, unless any node on that rail
      # has had an answer since. The last line is for version 0.1.0, which reports neither time.
      - record: ibacm:sa_stalled
        expr: >
          group by (instance) (
            ibacm_port_sa_timeout_time_seconds > time() - 3600
            > on (device, port) group_left
              max by (device, port) (ibacm_port_sa_answer_time_seconds)
            or increase(ibacm_timeouts_total{stage="route"}[5m]) > 0
              unless on (instance) ibacm_restarts_total
          )

      - alert: IbacmSaNotAnswering
        expr: count(ibacm:sa_stalled)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The subnet manager does not answer; nodes stalled: {{ $value }}"
          description: It is down or overloaded. Run `sminfo`. `ibacm:sa_stalled` lists the nodes.

      # The alerts that a dead SM would raise on every node are held back while this exists.
      - record: ibacm:sm_down
        expr: group(ALERTS{alertname="IbacmSaNotAnswering", alertstate="firing"})

      - alert: IbacmDown
        expr: up{job="ibacm"} == 0 or ibacm_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ibacm does not answer on {{ or $labels.host $labels.instance }}"
          description: Jobs there get no cached paths. Run `acme doctor` on the node.

      - alert: IbacmRestarting
        expr: changes(ibacm_start_time_seconds[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "ibacm keeps restarting on {{ $labels.instance }}"
          description: See its log, and `journalctl -u ibacm`.

      - alert: IbacmNoEndpoint
        expr: ibacm_endpoints == 0 unless on () ibacm:sm_down
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "ibacm has no active port with an address on {{ $labels.instance }}"
          description: Nothing resolves there. Run `acme doctor` on the node.

      # A port that was never cabled is no fault. This is one that was active within a day, or is
      # active on most nodes, on a node that still serves another.
      - record: ibacm:port_down
        expr: >
          (
            max_over_time(ibacm_port_active[1d]) == 1
            or ibacm_port_active
              and on (device, port) avg by (device, port) (ibacm_port_active) > 0.5
          )
          unless ibacm_port_active == 1
          and on (instance) ibacm_endpoints > 0

      # By rail, so that a dead switch is one alert.
      - alert: IbacmRailDown
        expr: count by (device, port) (ibacm:port_down)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.device }} port {{ $labels.port }} is down on
            {{- $nodes := printf "ibacm:port_down{device=%q,port=%q}" $labels.device $labels.port }}
            {{- range $i, $node := query $nodes | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ $node.Labels.instance }}{{ else if eq $i 5 }} and more{{ end }}
            {{- end }}
          description: Their other ports still work. Check the cables and the switch.

      - alert: IbacmNotInGroup
        expr: ibacm_group_joined == 0 unless on () ibacm:sm_down
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not in the multicast group of {{ $labels.pkey }}"
          description: It can neither ask peers nor answer them. Run `acme doctor` on the node.

      - alert: IbacmAddressConflict
        expr: ibacm_address_conflicts > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Another port claims an address of {{ $labels.instance }}"
          description: Jobs may reach the wrong node. `acme status` there names the other port.

      - alert: IbacmSaTimeouts
        expr: increase(ibacm_timeouts_total{stage="route"}[5m]) > 0 unless on () ibacm:sm_down
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queries from {{ $labels.instance }} to the SA keep timing out"
          description: Other queries are answered. Run `acme doctor` on the node.

      # At 10,000 nodes the fetches are spread over more than half an hour.
      - alert: IbacmSourceMissing
        expr: count by (kind) (ibacm_source_loaded == 0) unless on () ibacm:sm_down
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Endpoints that lack their {{ $labels.kind }}: {{ $value }}"
          description: Their jobs ask the fabric for each peer. See `acme status` on one of them.

      - alert: IbacmStaleAnswers
        expr: increase(ibacm_stale_answers_total[5m]) > 0 unless on () ibacm:sm_down
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves paths that the SA has not confirmed"
          description: See the SUSPECT entries of `acme cache list`, and the subnet manager.

      # One alert for the cluster: a new QoS policy is found by every node that runs a job.
      - alert: IbacmAuditMismatch
        expr: count(sum by (instance) (increase(ibacm_audit_mismatches_total[30m])) > 0)
        labels: {severity: warning}
        annotations:
          summary: "Nodes whose cached paths differed from the SA's: {{ $value }}"
          description: If the SM's configuration has changed, run `acme cache recheck` on all nodes.

      - alert: IbacmManyErrors
        expr: >
          rate(ibacm_daemon_error_total[5m]) / rate(ibacm_daemon_resolve_total[5m]) > 0.1
          and rate(ibacm_daemon_error_total[5m]) > 0.1
          unless on () ibacm:sm_down
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the requests fail on {{ $labels.instance }}"
          description: The last errors are in `acme status`.

      - alert: IbacmSlowLookups
        expr: >
          histogram_quantile(0.9, rate(ibacm_lookup_duration_seconds_bucket{outcome="found"}[5m]))
          > 1 unless on () ibacm:sm_down
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the lookups take over a second on {{ $labels.instance }}"
          description: Look for retries in `acme status`, and consider `route_prefetch yes`.

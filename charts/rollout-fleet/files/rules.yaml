# A Prometheus rule file as it stands. With monitoring.rules.enabled, the chart wraps it in a PrometheusRule.
groups:
  - name: rollout-fleet.records
    rules:
      # More than one gateway may have heard from a stream, so the largest counts.
      - record: rollout_fleet_demand
        expr: |
          sum by (namespace, fleet) (
            rollout_fleet_demand_sequences{stream=""}
            or max by (namespace, fleet, state, stream) (rollout_fleet_demand_sequences{stream!=""})
          )
  - name: rollout-fleet.alerts
    rules:
      - alert: RolloutFleetOperatorDown
        expr: absent(up{job="rollout-fleet", component="operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The operator does not answer. Fleets go on serving, but no sync lands.
      - alert: RolloutFleetDown
        expr: |
          rollout_fleet_ready_replicas == 0 and rollout_fleet_desired_replicas > 0
          and rollout_fleet_target_epoch + rollout_fleet_target_version > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Fleet {{ $labels.namespace }}/{{ $labels.fleet }} has a trainer's weights, but no replica in rotation.
      - alert: RolloutFleetNotReady
        expr: rollout_fleet_ready == 0 and rollout_fleet_desired_replicas > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Fleet {{ $labels.namespace }}/{{ $labels.fleet }} is not ready. `rollout-fleet status` says why.
      - alert: RolloutFleetSyncFailed
        expr: sum by (namespace, fleet) (increase(rollout_fleet_syncs_total{phase="Failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A sync of fleet {{ $labels.namespace }}/{{ $labels.fleet }} has failed. `rollout-fleet status` says why.
      - alert: RolloutFleetSyncSlow
        expr: rollout_fleet_open_sync_age_seconds > 300 unless ignoring (state) rollout_fleet_state{state="Asleep"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A sync of fleet {{ $labels.namespace }}/{{ $labels.fleet }} has been open for over five minutes.
      - alert: RolloutFleetReplicaLagging
        expr: rollout_fleet_replica_version_lag > 0 and rollout_fleet_replica_in_rotation == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.namespace }}/{{ $labels.pod }} is out of rotation, and does not reach the target.
      - alert: RolloutFleetEnginesRestarting
        expr: sum by (namespace, fleet) (increase(rollout_fleet_replica_engine_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Engines of fleet {{ $labels.namespace }}/{{ $labels.fleet }} have restarted three times or more in 30 minutes.
      - alert: RolloutFleetRequestsFailing
        expr: |
          sum by (namespace, fleet) (rate(rollout_fleet_gateway_requests_total{code=~"5.."}[5m]))
            / sum by (namespace, fleet) (rate(rollout_fleet_gateway_requests_total[5m])) > 0.05
          unless on (namespace, fleet) rollout_fleet_state{state="Serving"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests to fleet {{ $labels.namespace }}/{{ $labels.fleet }} fail, though it is not paused.

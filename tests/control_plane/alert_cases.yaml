# For `promtool test rules`. In each case the fleet `bad` has the fault, and `fine` only looks alike.
rule_files: [../../charts/rollout-fleet/files/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rollout_fleet_demand_sequences{fleet="a", pod="1", state="running", stream=""}', values: "3"}
      - {series: 'rollout_fleet_demand_sequences{fleet="a", pod="2", state="running", stream=""}', values: "4"}
      - {series: 'rollout_fleet_demand_sequences{fleet="a", pod="1", state="slots", stream="f0"}', values: "100"}
      - {series: 'rollout_fleet_demand_sequences{fleet="a", pod="2", state="slots", stream="f0"}', values: "90"}
    promql_expr_test:
      - expr: rollout_fleet_demand
        exp_samples: [{labels: 'rollout_fleet_demand{fleet="a"}', value: 107}]
  - interval: 1m
    input_series:
      - {series: 'up{job="rollout-fleet", component="operator"}', values: "1x10 0x10"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="RolloutFleetOperatorDown"})
        eval_time: 10m
      - expr: count(ALERTS{alertname="RolloutFleetOperatorDown", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 1}]
  - interval: 1m
    input_series:
      - {series: 'rollout_fleet_ready{fleet="bad"}', values: "0x40"}
      - {series: 'rollout_fleet_ready_replicas{fleet="bad"}', values: "0x40"}
      - {series: 'rollout_fleet_desired_replicas{fleet="bad"}', values: "2x40"}
      - {series: 'rollout_fleet_target_epoch{fleet="bad"}', values: "1x40"}
      - {series: 'rollout_fleet_target_version{fleet="bad"}', values: "0x40"}
      - {series: 'rollout_fleet_ready{fleet="fine"}', values: "0x40"}
      - {series: 'rollout_fleet_ready_replicas{fleet="fine"}', values: "0x40"}
      - {series: 'rollout_fleet_desired_replicas{fleet="fine"}', values: "2x20 0x20"}
      - {series: 'rollout_fleet_target_epoch{fleet="fine"}', values: "0x40"}
      - {series: 'rollout_fleet_target_version{fleet="fine"}', values: "0x40"}
    promql_expr_test:
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetDown", alertstate="firing"})
        eval_time: 10m
        exp_samples: &bad [{labels: '{fleet="bad"}', value: 1}]
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetNotReady", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad
  - interval: 1m
    input_series:
      - {series: 'rollout_fleet_syncs_total{fleet="bad", phase="Failed"}', values: "0x30 1x10"}
      - {series: 'rollout_fleet_syncs_total{fleet="fine", phase="Failed"}', values: "0x5 1x35"}
      - {series: 'rollout_fleet_open_sync_age_seconds{fleet="bad"}', values: "0+60x40"}
      - {series: 'rollout_fleet_open_sync_age_seconds{fleet="fine"}', values: "0+60x40"}
      - {series: 'rollout_fleet_state{fleet="bad", state="Asleep"}', values: "0x40"}
      - {series: 'rollout_fleet_state{fleet="fine", state="Asleep"}', values: "1x40"}
      - {series: 'rollout_fleet_state{fleet="bad", state="Serving"}', values: "1x40"}
      - {series: 'rollout_fleet_state{fleet="fine", state="Serving"}', values: "0x40"}
      - {series: 'rollout_fleet_replica_version_lag{fleet="bad"}', values: "2x40"}
      - {series: 'rollout_fleet_replica_version_lag{fleet="fine"}', values: "2x40"}
      - {series: 'rollout_fleet_replica_in_rotation{fleet="bad"}', values: "0x40"}
      - {series: 'rollout_fleet_replica_in_rotation{fleet="fine"}', values: "1x40"}
      - {series: 'rollout_fleet_replica_engine_restarts_total{fleet="bad"}', values: "0x10 1x5 2x5 3x20"}
      - {series: 'rollout_fleet_replica_engine_restarts_total{fleet="fine"}', values: "0x10 1x5 2x25"}
      - {series: 'rollout_fleet_gateway_requests_total{fleet="bad", code="200"}', values: "0+90x40"}
      - {series: 'rollout_fleet_gateway_requests_total{fleet="bad", code="503"}', values: "0+10x40"}
      - {series: 'rollout_fleet_gateway_requests_total{fleet="fine", code="503"}', values: "0+10x40"}
    promql_expr_test:
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetSyncFailed", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetSyncSlow", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetReplicaLagging", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetEnginesRestarting", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad
      - expr: sum by (fleet) (ALERTS{alertname="RolloutFleetRequestsFailing", alertstate="firing"})
        eval_time: 35m
        exp_samples: *bad

# One replica of eight GPUs. Each runs attention for requests of its own, and holds an eighth of the experts.
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: moe
spec:
  model: Qwen/Qwen3-30B-A3B
  parallelism: {data: 8, expert: true}
  engine:
    extraArgs: [--enable-return-routed-experts]  # only for a trainer that replays the routing
    env:
      - {name: VLLM_USE_V2_MODEL_RUNNER, value: "1"}  # which that flag needs
  hostCopy: {modelSize: 62G}

# It reads the store of the fleet that is trained: rollout-fleet pin evaluation --version 400
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: evaluation
spec:
  model: Qwen/Qwen3-8B
  weightStore: {uri: s3://my-bucket/run-7, secretName: store-credentials}

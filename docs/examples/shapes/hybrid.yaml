# Two pods of one GPU, each of which the engine and hybrid.py use in turn.
# The chart is installed as rollout-fleet, and has hybrid in trainer.fleets.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hybrid
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hybrid
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rollout-fleet-trainer}
subjects:
  - {kind: ServiceAccount, name: hybrid}
---
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: hybrid
spec:
  model: Qwen/Qwen2.5-0.5B-Instruct
  replicas: 2
  engine: {gpuMemoryUtilization: 0.7}
  hostCopy: {medium: Memory, modelSize: 1Gi}
  hybrid:
    serviceAccountName: hybrid
    trainer:
      # Your own image, with torch, transformers, this package and hybrid.py.
      image: registry.example.com/trainer:1
      command: [torchrun, hybrid.py, Qwen/Qwen2.5-0.5B-Instruct, "100"]

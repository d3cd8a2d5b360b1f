apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  annotations:
    rolloutfleet.dev/epoch: '1'
  creationTimestamp: '2026-12-25T08:28:12Z'
  generation: 1
  name: policy
  namespace: default
  resourceVersion: '327'
  uid: 4c0f0231-0843-4d9d-b9fe-5635161b780a
spec:
  engine:
    device: cuda
    dtype: auto
    enforceEager: false
    env:
    - name: A
      value: b
    extraArgs:
    - --block-size=32
    logprobsMode: processed_logprobs
    maxModelLen: 4096
    prefixCaching: true
    trustRemoteCode: false
  gateway:
    auth: Control
    replicas: 1
    serviceType: ClusterIP
  model: Qwen/Qwen3-8B
  parallelism:
    tensor: 1
  pausePolicy: Abort
  podTemplate:
    spec:
      containers:
      - name: engine
        resources:
          requests:
            cpu: '8'
      nodeSelector:
        pool: gpu
  replicas: 2
  state: Serving
  syncDefaults:
    inFlightPolicy: Recompute
    maxPaused: 100%
    timeoutSeconds: 600
  updateStrategy:
    maxUnavailable: 1
  weightStore:
    claimName: weights
    uri: file:///weights
status:
  conditions:
  - lastTransitionTime: '2026-12-25T08:28:14Z'
    message: 2 of 2 replicas are in rotation.
    observedGeneration: 1
    reason: Ready
    status: 'True'
    type: Ready
  current:
    epoch: 1
    version: 1
  endpoint: http://policy.default.svc:8000
  observedGeneration: 1
  readyReplicas: 2
  replicas: 2
  selector: rolloutfleet.dev/fleet=policy,app.kubernetes.io/component=replica
  state: Serving
  target:
    epoch: 1
    version: 1
  updatedReplicas: 2

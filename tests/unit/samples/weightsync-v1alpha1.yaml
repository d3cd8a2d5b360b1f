apiVersion: rolloutfleet.dev/v1alpha1
kind: WeightSync
metadata:
  creationTimestamp: '2026-12-25T08:28:14Z'
  generation: 1
  labels:
    rolloutfleet.dev/fleet: policy
  name: policy-1-1
  namespace: default
  ownerReferences:
  - apiVersion: rolloutfleet.dev/v1alpha1
    kind: RolloutReplica
    name: policy
    uid: 4c0f0231-0843-4d9d-b9fe-5635161b780a
  resourceVersion: '328'
  uid: 761111f9-8a82-4be1-88eb-32e66744ca22
spec:
  epoch: 1
  maxPaused: 50%
  rolloutReplicaRef:
    name: policy
  source:
    digest: 711fce5e5fe9b9b181065e1ac105a964
    uri: file:///weights/epoch-1/version-1
  ttlSecondsAfterFinished: 600
  version: 1
status:
  applyMethod: InPlace
  bytes: 976
  completionTime: '2026-12-25T08:28:14Z'
  conditions:
  - lastTransitionTime: '2026-12-25T08:28:14Z'
    message: Every replica in rotation serves 1:1.
    observedGeneration: 1
    reason: Served
    status: 'True'
    type: Complete
  - lastTransitionTime: '2026-12-25T08:28:14Z'
    message: Every replica in rotation serves 1:1.
    observedGeneration: 1
    reason: Served
    status: 'False'
    type: Failed
  - lastTransitionTime: '2026-12-25T08:28:14Z'
    message: Every replica in rotation serves 1:1.
    observedGeneration: 1
    reason: Served
    status: 'True'
    type: Finished
  digest: 711fce5e5fe9b9b181065e1ac105a964
  longestPauseSeconds: 0.016
  observedGeneration: 1
  phase: Complete
  replicas: 2
  stepSeconds:
    label: 0.001
    load: 0.003
    pause: 0.007
    reset: 0
    stage: 0.017
  updatedReplicas: 2

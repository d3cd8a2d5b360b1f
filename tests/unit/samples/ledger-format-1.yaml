apiVersion: v1
data:
  ledger.json: '{"format":1,"entries":[{"release":{"id":"d285cf81-5655-4055-bf17-a76d948e53b9","version":{"epoch":1,"version":0},"uri":"file:///weights/epoch-1/version-0","digest":"8fa08f37bfbfa48b602cff1698e9fd87","policy":"Recompute","max_paused":"100%","timeout":600.0},"since":1798187294.4530177},{"release":{"id":"761111f9-8a82-4be1-88eb-32e66744ca22","version":{"epoch":1,"version":1},"uri":"file:///weights/epoch-1/version-1","digest":"711fce5e5fe9b9b181065e1ac105a964","policy":"Recompute","max_paused":"50%","timeout":600.0},"since":1798187294.6031463}]}'
kind: ConfigMap
metadata:
  creationTimestamp: '2026-12-25T08:28:12Z'
  labels:
    app.kubernetes.io/managed-by: rollout-fleet
    rolloutfleet.dev/fleet: policy
  name: policy-target
  namespace: default
  ownerReferences:
  - apiVersion: rolloutfleet.dev/v1alpha1
    controller: true
    kind: RolloutReplica
    name: policy
    uid: 4c0f0231-0843-4d9d-b9fe-5635161b780a
  resourceVersion: '324'
  uid: b4a0a4e9-c99c-479f-835b-4c9dd041182a

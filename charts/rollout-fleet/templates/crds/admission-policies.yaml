{{- if .Values.crds.install }}
# Generated from operator/rollout_fleet/api by `make generate`. Do not edit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rolloutreplicas.rolloutfleet.dev
spec:
  matchConstraints:
    resourceRules:
    - apiGroups:
      - rolloutfleet.dev
      apiVersions:
      - v1alpha1
      resources:
      - rolloutreplicas
      operations:
      - UPDATE
  matchConditions:
  - name: may-only-patch
    expression: '!authorizer.group(''rolloutfleet.dev'').resource(''rolloutreplicas'').namespace(request.namespace).check(''create'').allowed()
      && !authorizer.group(''rolloutfleet.dev'').resource(''rolloutreplicas'').namespace(request.namespace).name(request.name).check(''update'').allowed()'
  variables:
  - name: before
    expression: oldObject.metadata.?annotations.orValue({})
  - name: after
    expression: object.metadata.?annotations.orValue({})
  validations:
  - expression: object.spec.?model == oldObject.spec.?model && object.spec.?parallelism == oldObject.spec.?parallelism
      && object.spec.?engine == oldObject.spec.?engine && object.spec.?weightStore == oldObject.spec.?weightStore
      && object.spec.?hostCopy == oldObject.spec.?hostCopy && object.spec.?syncDefaults == oldObject.spec.?syncDefaults
      && object.spec.?updateStrategy == oldObject.spec.?updateStrategy && object.spec.?gateway == oldObject.spec.?gateway
      && object.spec.?hybrid == oldObject.spec.?hybrid && object.spec.?podTemplate == oldObject.spec.?podTemplate
      && object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?finalizers == oldObject.metadata.?finalizers
      && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    message: This account may change only a fleet's replicas, state, pausePolicy, pausedUntil, sleepLevel, weightsAwake.
      Changing anything else takes the right to create or update RolloutReplicas.
    reason: Forbidden
  - expression: '[variables.before, variables.after].all(side, side.all(key, key.startsWith(''rolloutfleet.dev/'')
      || variables.before[?key] == variables.after[?key]))'
    message: This account may change only annotations under rolloutfleet.dev/. Changing anything else takes the
      right to create or update RolloutReplicas.
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rolloutreplicas.rolloutfleet.dev
spec:
  policyName: rolloutreplicas.rolloutfleet.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weightsyncs.rolloutfleet.dev
spec:
  matchConstraints:
    resourceRules:
    - apiGroups:
      - rolloutfleet.dev
      apiVersions:
      - v1alpha1
      resources:
      - weightsyncs
      operations:
      - CREATE
  validations:
  - expression: authorizer.group('rolloutfleet.dev').resource('rolloutreplicas').namespace(request.namespace).name(object.spec.rolloutReplicaRef.name).check('patch').allowed()
    message: Changing a fleet's weights takes the right to patch that fleet. For a trainer, list the fleet in the
      chart's trainer.fleets.
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weightsyncs.rolloutfleet.dev
spec:
  policyName: weightsyncs.rolloutfleet.dev
  validationActions:
  - Deny
{{- end }}

apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "rollout-fleet.roleKind" . }}
metadata:
  name: {{ .Release.Name }}-trainer
  {{- include "rollout-fleet.roleScope" . | nindent 2 }}
rules:
  - apiGroups: [rolloutfleet.dev]
    resources: [rolloutreplicas]
    verbs: [get, list, watch{{ if .Values.trainer.createFleets }}, create{{ end }}]
  - apiGroups: [rolloutfleet.dev]
    resources: [weightsyncs]
    verbs: [get, list, watch, create]
  {{- with .Values.trainer.fleets }}
  # The admission policies limit a patch to the fleet's state, and WeightSyncs to these fleets.
  - apiGroups: [rolloutfleet.dev]
    resources: [rolloutreplicas]
    verbs: [patch]
    resourceNames: {{ toJson . }}
  # A rollback looks its version up in the fleet's record of targets.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
    resourceNames:
      {{- range . }}
      - {{ . }}-target
      {{- end }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    resourceNames:
      {{- range . }}
      - {{ . }}-api-key
      - {{ . }}-token
      {{- end }}
  {{- end }}
{{- range .Values.trainer.serviceAccounts }}
{{- if and $.Values.singleNamespace (ne .namespace $.Release.Namespace) }}
{{- fail (printf "With singleNamespace, service account %s must be in namespace %s." .name $.Release.Namespace) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Name }}-trainer-{{ .name }}
  namespace: {{ quote .namespace }}
  labels:
    {{- include "rollout-fleet.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ include "rollout-fleet.roleKind" $ }}
  name: {{ $.Release.Name }}-trainer
subjects:
  - kind: ServiceAccount
    name: {{ quote .name }}
    namespace: {{ quote .namespace }}
{{- end }}

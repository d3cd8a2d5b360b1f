{{- define "rollout-fleet.selector" -}}
app.kubernetes.io/name: rollout-fleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rollout-fleet.labels" -}}
{{ include "rollout-fleet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rollout-fleet.image" -}}
{{- $advice := "Set image.repository to where you pushed the image that `make image` builds." -}}
{{ required $advice .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "rollout-fleet.roleKind" -}}
{{ ternary "Role" "ClusterRole" .Values.singleNamespace }}
{{- end }}

{{/* The metadata of a role or binding, which has a namespace only in one-namespace mode. */}}
{{- define "rollout-fleet.roleScope" -}}
{{- if .Values.singleNamespace -}}
namespace: {{ .Release.Namespace | quote }}
{{ end -}}
labels:
  {{- include "rollout-fleet.labels" . | nindent 2 }}
{{- end }}

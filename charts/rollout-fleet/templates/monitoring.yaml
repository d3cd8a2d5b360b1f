{{- define "rollout-fleet.monitoringMetadata" -}}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (dict) .labels (include "rollout-fleet.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- define "rollout-fleet.scrape" -}}
interval: {{ .interval | quote }}
relabelings:
  - {action: replace, targetLabel: job, replacement: rollout-fleet}
  - {action: replace, targetLabel: component, replacement: {{ .component }}}
{{- end }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-operator
  {{- include "rollout-fleet.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rollout-fleet.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The label namespace is to be each fleet's, and not the operator's own.
      honorLabels: true
      {{- include "rollout-fleet.scrape" (dict "interval" .interval "component" "operator") | nindent 6 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-fleets
  {{- include "rollout-fleet.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- if not $.Values.singleNamespace }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: rolloutfleet.dev/fleet, operator: Exists}
  podMetricsEndpoints:
    - port: agent
      {{- include "rollout-fleet.scrape" (dict "interval" .interval "component" "agent") | nindent 6 }}
        - {action: replace, targetLabel: fleet, sourceLabels: [__meta_kubernetes_pod_label_rolloutfleet_dev_fleet]}
    # A gateway names its fleet itself. This port has none of the sums that its port 8000 has.
    - port: metrics
      {{- include "rollout-fleet.scrape" (dict "interval" .interval "component" "gateway") | nindent 6 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  {{- include "rollout-fleet.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard
  {{- include "rollout-fleet.monitoringMetadata" (dict "root" $ "labels" .labels) | nindent 2 }}
data:
  rollout-fleet.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

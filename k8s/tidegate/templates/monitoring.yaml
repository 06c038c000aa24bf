{{/* Takes (list $ PART). */}}
{{- define "tidegate.monitoredMetadata" -}}
{{- $metadata := include "tidegate.metadata" . | fromYaml -}}
{{- $_ := mergeOverwrite $metadata.labels (first .).Values.monitoring.labels -}}
{{- toYaml $metadata -}}
{{- end }}

{{- $monitoring := .Values.monitoring }}
{{- $rules := .Files.Get "dashboards/alerts.yaml" }}
{{- if and (or $monitoring.alerts $monitoring.dashboards) (not $rules) }}
{{- fail "the chart's `dashboards` link leads nowhere: install from a whole checkout, or from `helm package`" }}
{{- end }}

{{- if $monitoring.scrape }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tidegate.monitoredMetadata" (list . "gateway") | nindent 2 }}
spec:
  # The series get the release's name as `job`, which KEDA's queries rely on.
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      {{- include "tidegate.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ $monitoring.interval }}
      authorization:
        credentials: { name: {{ include "tidegate.gatewaySecret" . | quote }}, key: read-token }
{{- if .Values.loadgen.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tidegate.monitoredMetadata" (list . "loadgen") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tidegate.selector" (list . "loadgen") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
{{- end }}
{{- end }}

{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tidegate.monitoredMetadata" (list . "alerts") | nindent 2 }}
spec:
  {{- $spec := fromYaml $rules }}
  {{- range $spec.groups }}
  {{- range .rules }}
  {{- if eq (.alert | default "") "TidegateTenantUsesManyGPUs" }}
  {{- $_ := set . "expr" (regexReplaceAll "[0-9.]+$" .expr (toJson $monitoring.manyGpus)) }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $spec | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidegate.metadata" (list $ (printf "dashboard-%s" (base $path | trimSuffix ".json" | replace "_" "-"))) | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{- /* The sidecar puts the dashboards of all charts in one folder. */}}
  tidegate-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}

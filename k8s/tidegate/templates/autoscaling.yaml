{{- $scaling := .Values.autoscaling }}
{{- range $name, $pool := include "tidegate.pools" . | fromYaml }}
{{- if $pool.scales }}
{{- $part := list $ (printf "pool-%s" $name) }}
{{- $query := printf "sum(tidegate_pool_gpus_demanded{namespace=%q,job=%q,pool=%q})" $.Release.Namespace $.Release.Name $name }}
{{- $perServer := mulf (max 1 $pool.gpu.count) $scaling.utilization | toString }}
{{- /* A query without data is then an error, so a failed scrape removes no servers. */}}
{{- $metadata := dict "serverAddress" $scaling.prometheus "query" $query "threshold" $perServer "ignoreNullValues" "false" }}
{{- $trigger := dict "type" "prometheus" "metricType" "AverageValue" "metadata" $metadata }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "tidegate.name" $part }}
  minReplicaCount: {{ int $pool.minReplicas }}
  maxReplicaCount: {{ int $pool.maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ int $scaling.idleSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "tidegate.name" $part }}
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $scaling.idleSeconds }}
  triggers:
    {{- mergeOverwrite $trigger (deepCopy $scaling.trigger) | list | toYaml | nindent 4 }}
{{- end }}
{{- end }}

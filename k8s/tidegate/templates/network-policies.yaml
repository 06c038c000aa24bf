{{/* Lets only the gateway reach a part. Takes (list $ PART). */}}
{{- define "tidegate.onlyFromGateway" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidegate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "tidegate.selector" (list (first .) "gateway") | nindent 14 }}
{{- end }}

{{/* The `from` of a port with `sourceRanges`, if it has any. Takes its values. */}}
{{- define "tidegate.fromRanges" -}}
{{- /* A balancer's source ranges do not cover the node ports behind it. */}}
{{- if .sourceRanges }}
      from:
        - namespaceSelector: {}
        {{- range concat .sourceRanges (.config.proxy_protocol | default list) }}
        - ipBlock:
            cidr: {{ contains "/" . | ternary . (printf "%s/%d" . (contains ":" . | ternary 128 32)) | quote }}
        {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidegate.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidegate.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8003
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Values.monitoring.namespace | quote }}
    {{- range $endpoint := include "tidegate.endpoints" . | fromYaml }}
    - ports:
        {{- range until 3 }}
        - port: {{ add $endpoint.port . }}
        {{- end }}
      {{- include "tidegate.fromRanges" $endpoint }}
    {{- end }}
    {{- if .Values.join.pools }}
    - ports:
        - port: 8004
      {{- include "tidegate.fromRanges" .Values.join }}
    {{- end }}
{{- range $name, $_ := .Values.pools }}
---
{{ include "tidegate.onlyFromGateway" (list $ (printf "pool-%s" $name)) }}
{{- end }}
{{- if .Values.valkey.enabled }}
---
{{ include "tidegate.onlyFromGateway" (list . "valkey") }}
{{- end }}
{{- end }}

{{- define "tidegate.loadgenPod" -}}
{{- $loadgen := .Values.loadgen -}}
{{- $endpoint := $loadgen.endpoint | default (include "tidegate.endpoints" . | fromYaml | keys | sortAlpha | first) -}}
restartPolicy: Never
securityContext: { fsGroup: 10001 }
containers:
  - name: loadgen
    image: {{ .Values.image | quote }}
    command: [loadgen, run]
    args:
      - --protocol=grpc
      - --url={{ include "tidegate.name" (list . $endpoint) }}:8001
      - {{ printf "--site=%s" $loadgen.site | quote }}
      - --seed=$(INDEX)
      - --sequence-id-range=$(INDEX)000000001:$(INDEX)999999999
      - --metrics-listen=0.0.0.0:8002
      - --no-progress
      {{- if $loadgen.resultsClaim }}
      - --json=/results/$(POD).json
      {{- end }}
      {{- range $loadgen.args }}
      - {{ quote . }}
      {{- end }}
    env:
      - name: INDEX
        valueFrom:
          fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
      - name: POD
        valueFrom:
          fieldRef: { fieldPath: metadata.name }
    ports:
      - { name: metrics, containerPort: 8002 }
    {{- with $loadgen.resultsClaim }}
    volumeMounts:
      - { name: results, mountPath: /results }
volumes:
  - name: results
    persistentVolumeClaim: { claimName: {{ quote . }} }
    {{- end }}
{{- end }}

{{- if .Values.loadgen.enabled }}
{{- $part := list . "loadgen" }}
{{- $pods := int .Values.loadgen.pods }}
{{- $template := include "tidegate.pod" (list . "loadgen" .Values.loadgen (include "tidegate.loadgenPod" .)) }}
{{- /* A Job cannot be changed, so other settings make another Job. */}}
{{- $digest := printf "%d %s" $pods $template | sha256sum | trunc 6 }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tidegate.name" (list . (printf "loadgen-%s" $digest)) }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tidegate.labels" $part | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $pods }}
  parallelism: {{ $pods }}
  # A pod that fails neither runs again, out of step, nor ends the others.
  backoffLimitPerIndex: 0
  template:
    {{- $template | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "tidegate.selector" $part | nindent 4 }}
  ports:
    - { name: metrics, port: 8002, targetPort: metrics }
{{- end }}

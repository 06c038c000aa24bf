{{- define "tidegate.valkeyPod" -}}
securityContext: { fsGroup: 10001 }
containers:
  - name: valkey
    image: {{ .Values.valkey.image | quote }}
    command: [valkey-server]
    args: [--dir, /data, --appendonly, "yes", --save, "", --requirepass, $(PASSWORD)]
    env:
      - name: PASSWORD
        valueFrom:
          secretKeyRef: { name: {{ include "tidegate.valkeySecret" . | quote }}, key: password }
    ports:
      - { name: valkey, containerPort: 6379 }
    livenessProbe:
      tcpSocket: { port: valkey }
      failureThreshold: 6
    readinessProbe:
      tcpSocket: { port: valkey }
      periodSeconds: 2
    volumeMounts:
      - { name: data, mountPath: /data }
{{- end }}

{{- if .Values.valkey.enabled }}
{{- $part := list . "valkey" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
spec:
  serviceName: {{ include "tidegate.name" $part }}
  replicas: 1
  selector:
    matchLabels:
      {{- include "tidegate.selector" $part | nindent 6 }}
  template:
    {{- include "tidegate.pod" (list . "valkey" .Values.valkey (include "tidegate.valkeyPod" .)) | nindent 4 }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        {{- include "tidegate.claim" .Values.valkey.storage | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "tidegate.selector" $part | nindent 4 }}
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
{{- if not .Values.valkey.secret }}
---
{{ include "tidegate.randomSecret" (list . "valkey" (list "password")) }}
{{- end }}
{{- end }}

{{- $part := list . "gateway" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tidegate.metadata" $part | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "tidegate.name" $part }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tidegate.name" $part }}
    namespace: {{ .Release.Namespace | quote }}

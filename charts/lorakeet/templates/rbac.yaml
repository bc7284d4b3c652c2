{{- $name := include "lorakeet.operator" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labels" . | nindent 4 }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- /* Releases of one name in two namespaces must not share a role. */}}
{{- $metadata := dict "name" (print $.Release.Namespace "-" $name) "labels" (include "lorakeet.labels" $ | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [lorakeet.dev]
    resources: [inferencedeployments, loraadapters]
    verbs: [list, watch]
  - apiGroups: [lorakeet.dev]
    resources: [inferencedeployments/status, loraadapters/status]
    verbs: [patch]
  - apiGroups: [lorakeet.dev]
    resources: [inferencedeployments/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [services, secrets]
    verbs: &own [get, list, watch, create, update, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: *own
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: *own
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: *own
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: *own
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- $election := dict "name" (print $name "-election") "namespace" .Release.Namespace "labels" (include "lorakeet.labels" . | fromYaml) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $election | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $election | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $election.name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}

{{- $name := include "lorakeet.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- /* Made here, so that a mistyped override is refused in a cluster without the CRD too. */}}
{{- $alerts := include "lorakeet.alerts" . }}

{{- if and $monitoring.podMonitors.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
{{- range $component, $port := dict "operator" "metrics" "server" "http" "gateway" "private" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list $ $monitoring.podMonitors.labels) | nindent 4 }}
spec:
  {{- if eq $component "operator" }}
  selector:
    matchLabels: {{- include "lorakeet.operatorSelector" $ | nindent 6 }}
  {{- else }}
  selector:
    matchLabels:
      app.kubernetes.io/name: lorakeet
      app.kubernetes.io/component: {{ $component }}
  namespaceSelector: {{ empty $.Values.watchNamespaces | ternary (dict "any" true) (dict "matchNames" $.Values.watchNamespaces) | toJson }}
  {{- end }}
  # The dashboards and alerts select by these.
  podTargetLabels: [app.kubernetes.io/name, app.kubernetes.io/component, lorakeet.dev/deployment]
  podMetricsEndpoints:
    - port: {{ $port }}
      interval: {{ $monitoring.podMonitors.interval }}
      {{- range $field, $rules := pick $monitoring.podMonitors "relabelings" "metricRelabelings" }}
      {{- if $rules }}
      {{ $field }}: {{ toJson $rules }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}

{{- if and $monitoring.alerts.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list . $monitoring.alerts.labels) | nindent 4 }}
spec: {{- $alerts | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $monitoring.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list $ $monitoring.dashboards.labels) | nindent 4 }}
  annotations: {{ $monitoring.dashboards.annotations | default dict | toJson }}
data:
  # The sidecar writes every chart's keys into one folder.
  lorakeet-{{ base $path }}: | {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}

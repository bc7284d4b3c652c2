{{- $name := include "lorakeet.operator" . }}
{{- $selector := include "lorakeet.operatorSelector" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list . $selector) | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas | default 1 }}
  # Release 0.1 takes no Lease, so it must have ended before its successor starts. Serving goes on meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lorakeet.labelsWith" (list . (merge dict $selector (.Values.operator.podLabels | default dict))) | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" "prometheus.io/path" "/metrics" }}
      annotations: {{- mergeOverwrite $scrape (.Values.operator.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service whose name starts with "lorakeet" would otherwise set LORAKEET_* variables.
      enableServiceLinks: false
      {{- include "lorakeet.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
      containers:
        - name: operator
          {{- include "lorakeet.container" . | nindent 10 }}
          command: [lorakeet-operator, run]
          env:
            - {name: LORAKEET_HOST, value: 0.0.0.0}
            - {name: LORAKEET_OPERATOR_IMAGE, value: {{ include "lorakeet.image" (list . "operator") | quote }}}
            - {name: LORAKEET_SERVER_IMAGE_CUDA, value: {{ include "lorakeet.image" (list . "serverCuda") | quote }}}
            - {name: LORAKEET_SERVER_IMAGE_CPU, value: {{ include "lorakeet.image" (list . "serverCpu") | quote }}}
            - {name: LORAKEET_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
            - {name: LORAKEET_IMAGE_PULL_SECRETS, value: {{ join "," .Values.image.pullSecrets | quote }}}
            - {name: LORAKEET_NAMESPACES, value: {{ join "," .Values.watchNamespaces | quote }}}
            - {name: LORAKEET_LOG_FORMAT, value: {{ .Values.operator.logFormat }}}
            - {name: LORAKEET_LEASE, value: {{ $name }}}
            - name: LORAKEET_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: LORAKEET_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: LORAKEET_OPERATOR_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with .Values.operator.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list . $selector) | nindent 4 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}

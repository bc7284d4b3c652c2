{{- $operator := include "lorakeet.operator" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lorakeet.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labelsWith" (list . (dict "app.kubernetes.io/component" "test")) | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  serviceAccountName: {{ $operator }}
  {{- include "lorakeet.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "lorakeet.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          import sys, urllib.request
          from kubernetes import client, config

          address, *namespaces = sys.argv[1:]
          urllib.request.urlopen(f"http://{address}:8080/healthz", timeout=10)
          print("The operator answers.")
          try:
              config.load_incluster_config()
          except config.ConfigException:
              config.load_kube_config()
          api = client.CustomObjectsApi()
          for plural in ("inferencedeployments", "loraadapters"):
              for namespace in namespaces:
                  api.list_namespaced_custom_object("lorakeet.dev", "v1alpha1", namespace, plural, limit=1)
              if not namespaces:
                  api.list_cluster_custom_object("lorakeet.dev", "v1alpha1", plural, limit=1)
              print(f"Its account can list {plural}.")
      args: {{ prepend (.Values.watchNamespaces | default list) (printf "$(%s_SERVICE_HOST)" (upper $operator | replace "-" "_")) | toJson }}

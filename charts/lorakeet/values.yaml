image:
  # Where `make push` put the images, such as registry.example.com/team.
  # Empty: they are already on the nodes, as after `make kind`.
  registry: ""
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of pull Secrets. They must exist in the release's namespace and in each deployment's.
  pullSecrets: []
  # Whole references, by tag or digest. Each replaces REGISTRY/NAME:TAG for one image.
  operator: ""
  serverCuda: ""
  serverCpu: ""

# The namespaces whose resources the operator serves, with a Role in each. They must exist.
# Empty: all of them, with a ClusterRole.
watchNamespaces: []

# Added to every object of the release, and to the operator's pod.
commonLabels: {}

crds:
  # False leaves the CRDs to `kubectl apply -f crds/`. Uninstalling never removes them.
  install: true

operator:
  # One leads. With 2, the other takes over within 20 s if the leader's node is lost.
  replicas: 1
  # text or json.
  logFormat: text
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # More variables, as in a container's `env`.
  env: []

monitoring:
  podMonitors:
    # Rendered only where the cluster has the Prometheus operator's CRDs.
    enabled: true
    interval: 15s
    # What your Prometheus selects monitors by, such as `release: kube-prometheus-stack`.
    labels: {}
    # As in a PodMonitor's endpoint. The dashboards and alerts need the labels that are there.
    relabelings: []
    metricRelabelings: []
  alerts:
    # A PrometheusRule, rendered only where the cluster has that CRD.
    enabled: true
    labels: {}
    # Added to every alert, for Alertmanager to route by.
    ruleLabels: {}
    # By an alert's name: enabled, threshold, for, expr, labels and annotations. For example,
    # LorakeetFirstTokenSlow: {threshold: 2, for: 5m, labels: {severity: critical}}
    overrides: {}
  dashboards:
    # One ConfigMap a dashboard, for Grafana's sidecar.
    enabled: true
    # Empty: the release's namespace.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

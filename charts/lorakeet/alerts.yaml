# A Prometheus rules file. The chart also renders it as a PrometheusRule.
groups:
  - name: lorakeet
    rules:
      - alert: LorakeetCPUThrottled
        expr: |
          sum by (namespace, lorakeet_dev_deployment, pod) (rate(lorakeet_cpu_throttled_periods_total[5m]))
            / sum by (namespace, lorakeet_dev_deployment, pod) (rate(lorakeet_cpu_periods_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} runs out of CPU quota in {{ $value | humanizePercentage }} of periods."
          runbook: docs/runbook.md#lorakeetcputhrottled

      - alert: LorakeetAdapterLoadsSlow
        expr: |
          histogram_quantile(0.9, sum by (namespace, lorakeet_dev_deployment, le)
            (rate(lorakeet_adapter_load_seconds_bucket{stage="total"}[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One adapter load in ten on {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} takes over 10 s."
          runbook: docs/runbook.md#lorakeetadapterloadsslow

      # The wait is longer than the window, so one bad adapter that is refused once alerts nobody.
      - alert: LorakeetAdapterLoadsFailing
        expr: |
          sum by (namespace, lorakeet_dev_deployment) (rate(lorakeet_adapter_loads_total{result!="success"}[10m]))
            / sum by (namespace, lorakeet_dev_deployment) (rate(lorakeet_adapter_loads_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of adapter loads on {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} fail."
          runbook: docs/runbook.md#lorakeetadapterloadsfailing

      - alert: LorakeetAdapterCacheThrashing
        expr: |
          (sum by (namespace, lorakeet_dev_deployment) (rate(lorakeet_adapter_lookups_total{tier=~"disk|source"}[10m])) > 0.1)
            / sum by (namespace, lorakeet_dev_deployment) (rate(lorakeet_adapter_lookups_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of adapter requests to {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} wait for a load."
          runbook: docs/runbook.md#lorakeetadaptercachethrashing

      # A queue that has grown to the server's limit stays flat, so this asks that it does not shrink.
      - alert: LorakeetQueueGrowing
        expr: |
          sum by (namespace, lorakeet_dev_deployment) (avg_over_time(vllm:num_requests_waiting{app_kubernetes_io_name="lorakeet"}[5m])) > 10
            unless sum by (namespace, lorakeet_dev_deployment) (avg_over_time(vllm:num_requests_waiting{app_kubernetes_io_name="lorakeet"}[5m]))
              < 0.9 * sum by (namespace, lorakeet_dev_deployment) (avg_over_time(vllm:num_requests_waiting{app_kubernetes_io_name="lorakeet"}[5m] offset 5m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests reach {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} faster than it answers them."
          runbook: docs/runbook.md#lorakeetqueuegrowing

      # Relabelled so that it is routed like the alerts above: by the deployment's namespace, not the operator's.
      - alert: LorakeetNoReadyPod
        expr: |
          label_replace(label_replace(
            max by (resource_namespace, deployment) (lorakeet_operator_replicas{state="ready"}) == 0
              and max by (resource_namespace, deployment) (lorakeet_operator_replicas{state="desired"}) > 0,
            "namespace", "$1", "resource_namespace", "(.*)"), "lorakeet_dev_deployment", "$1", "deployment", "(.*)")
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} has no pod that takes requests."
          runbook: docs/runbook.md#lorakeetnoreadypod

      - alert: LorakeetOperatorDown
        expr: |
          absent(up{app_kubernetes_io_name="lorakeet", app_kubernetes_io_component="operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Lorakeet operator answers. Serving goes on, but nothing changes or scales."
          runbook: docs/runbook.md#lorakeetoperatordown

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
          summary: "One adapter load in ten on {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} takes over {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#lorakeetadapterloadsslow

      # Only adapters that were admitted count, so a mistyped source alerts nobody. Nor does a fault that
      # keeps to one tenant, whose adapters' statuses tell it.
      - alert: LorakeetAdapterLoadsFailing
        expr: |
          count by (namespace, lorakeet_dev_deployment) (max by (namespace, lorakeet_dev_deployment, adapter) (lorakeet_adapter_unloadable))
            and (
              max by (namespace, lorakeet_dev_deployment) (lorakeet_adapter_unloadable{tenant=""})
              or count by (namespace, lorakeet_dev_deployment) (max by (namespace, lorakeet_dev_deployment, tenant) (lorakeet_adapter_unloadable)) >= 2
            )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} can no longer load {{ $value }} of its adapters."
          adapters: >-
            {{ range $index, $each := printf "topk(10, max by (adapter, reason) (lorakeet_adapter_unloadable{namespace=%q, lorakeet_dev_deployment=%q}))"
            $labels.namespace $labels.lorakeet_dev_deployment | query | sortByLabel "adapter" }}{{ if $index }}, {{ end }}{{ $each.Labels.adapter }}
            ({{ $each.Labels.reason }}){{ end }}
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

      - alert: LorakeetRollStuck
        expr: |
          label_replace(label_replace(
            max by (resource_namespace, deployment) (lorakeet_operator_roll_stalled) == 1,
            "namespace", "$1", "resource_namespace", "(.*)"), "lorakeet_dev_deployment", "$1", "deployment", "(.*)")
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The roll of {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} does not go on."
          runbook: docs/runbook.md#lorakeetrollstuck

      # Callers' own mistakes are no errors. Adapters that cannot be loaded are left to LorakeetAdapterLoadsFailing.
      # The wait is longer than the window, so one failure on a quiet deployment alerts nobody.
      - alert: LorakeetErrorRateHigh
        expr: |
          sum by (namespace, lorakeet_dev_deployment) (
            rate(lorakeet_requests_total{result="error"}[5m])
              unless on (namespace, lorakeet_dev_deployment, adapter) max_over_time(lorakeet_adapter_unloadable[5m])
          ) / sum by (namespace, lorakeet_dev_deployment) (rate(lorakeet_requests_total{result=~"success|error"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} fail."
          runbook: docs/runbook.md#lorakeeterrorratehigh

      - alert: LorakeetFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum by (namespace, lorakeet_dev_deployment, le)
            (rate(lorakeet_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten to {{ $labels.namespace }}/{{ $labels.lorakeet_dev_deployment }} waits over {{ $value | humanizeDuration }} for its first token."
          runbook: docs/runbook.md#lorakeetfirsttokenslow

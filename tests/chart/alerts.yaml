# Cases for `promtool test rules`. A check with no exp_alerts expects silence.
rule_files: [../../charts/lorakeet/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: half of the periods are throttled
    interval: 1m
    input_series:
      - series: lorakeet_cpu_periods_total{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1"}
        values: 0+600x30
      - series: lorakeet_cpu_throttled_periods_total{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1"}
        values: 0+300x30
    alert_rule_test:
      - {alertname: LorakeetCPUThrottled, eval_time: 5m}
      - alertname: LorakeetCPUThrottled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, pod: smol-1, severity: warning}
            exp_annotations:
              summary: team/smol-1 runs out of CPU quota in 50% of periods.
              runbook: docs/runbook.md#lorakeetcputhrottled

  - name: a tenth of the periods are throttled
    interval: 1m
    input_series:
      - series: lorakeet_cpu_periods_total{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1"}
        values: 0+600x30
      - series: lorakeet_cpu_throttled_periods_total{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1"}
        values: 0+60x30
    alert_rule_test:
      - {alertname: LorakeetCPUThrottled, eval_time: 20m}

  - name: half of the loads are slow
    interval: 1m
    input_series:
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="10.0"}
        values: 0+5x30
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="30.0"}
        values: 0+10x30
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="+Inf"}
        values: 0+10x30
    alert_rule_test:
      - alertname: LorakeetAdapterLoadsSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: One adapter load in ten on team/smol takes over 26s.
              runbook: docs/runbook.md#lorakeetadapterloadsslow

  - name: every load is quick
    interval: 1m
    input_series:
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="10.0"}
        values: 0+10x30
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="30.0"}
        values: 0+10x30
      - series: lorakeet_adapter_load_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", stage="total", le="+Inf"}
        values: 0+10x30
    alert_rule_test:
      - {alertname: LorakeetAdapterLoadsSlow, eval_time: 25m}

  - name: an adapter of the deployment's own can no longer be loaded
    interval: 1m
    input_series:
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1", adapter="sql", reason="RevisionLost"}
        values: 1+0x30
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-2", adapter="sql", reason="RevisionLost"}
        values: 1+0x30
    alert_rule_test:
      - {alertname: LorakeetAdapterLoadsFailing, eval_time: 10m}
      - alertname: LorakeetAdapterLoadsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: team/smol can no longer load 1 of its adapters.
              adapters: sql (RevisionLost)
              runbook: docs/runbook.md#lorakeetadapterloadsfailing

  - name: two tenants lose their adapters
    interval: 1m
    input_series:
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1", adapter="a/sql", tenant="a", reason="SourceDenied"}
        values: 1+0x30
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1", adapter="b/sql", tenant="b", reason="SourceUnavailable"}
        values: 1+0x30
    alert_rule_test:
      - alertname: LorakeetAdapterLoadsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: team/smol can no longer load 2 of its adapters.
              adapters: a/sql (SourceDenied), b/sql (SourceUnavailable)
              runbook: docs/runbook.md#lorakeetadapterloadsfailing

  - name: one team mistypes a source, a Secret and a model's name
    interval: 1m
    input_series:
      - series: lorakeet_adapter_loads_total{namespace="team", lorakeet_dev_deployment="smol", result="error"}
        values: 0+2x30
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1", adapter="a/sql", tenant="a", reason="SourceDenied"}
        values: 1+0x30
      - series: lorakeet_adapter_unloadable{namespace="team", lorakeet_dev_deployment="smol", pod="smol-1", adapter="a/json", tenant="a", reason="SourceDenied"}
        values: 1+0x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="a/sql", result="error"}
        values: 0+600x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="_other", result="rejected"}
        values: 0+600x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="b/sql", result="success"}
        values: 0+60x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="b/sql", result="error"}
        values: 0+0x30
    alert_rule_test:
      - {alertname: LorakeetAdapterLoadsFailing, eval_time: 25m}
      - {alertname: LorakeetErrorRateHigh, eval_time: 25m}

  - name: half of the requests load from disk
    interval: 1m
    input_series:
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="device"}
        values: 0+60x30
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="disk"}
        values: 0+60x30
    alert_rule_test:
      - alertname: LorakeetAdapterCacheThrashing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: 50% of adapter requests to team/smol wait for a load.
              runbook: docs/runbook.md#lorakeetadaptercachethrashing

  - name: few of many requests load from disk
    interval: 1m
    input_series:
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="device"}
        values: 0+600x30
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="disk"}
        values: 0+60x30
    alert_rule_test:
      - {alertname: LorakeetAdapterCacheThrashing, eval_time: 25m}

  - name: a quiet deployment loads now and then
    interval: 1m
    input_series:
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="device"}
        values: 0+0x30
      - series: lorakeet_adapter_lookups_total{namespace="team", lorakeet_dev_deployment="smol", tier="disk"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: LorakeetAdapterCacheThrashing, eval_time: 25m}

  - name: the queue grows
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{namespace="team", lorakeet_dev_deployment="smol", app_kubernetes_io_name="lorakeet"}
        values: 0+5x30
    alert_rule_test:
      - alertname: LorakeetQueueGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: Requests reach team/smol faster than it answers them.
              runbook: docs/runbook.md#lorakeetqueuegrowing

  - name: the queue stays at its limit
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{namespace="team", lorakeet_dev_deployment="smol", app_kubernetes_io_name="lorakeet"}
        values: 1024+0x30
    alert_rule_test:
      - alertname: LorakeetQueueGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: Requests reach team/smol faster than it answers them.
              runbook: docs/runbook.md#lorakeetqueuegrowing

  - name: a backlog drains
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{namespace="team", lorakeet_dev_deployment="smol", app_kubernetes_io_name="lorakeet"}
        values: 600-20x30
    alert_rule_test:
      - {alertname: LorakeetQueueGrowing, eval_time: 15m}
      - {alertname: LorakeetQueueGrowing, eval_time: 25m}

  - name: a few requests wait
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{namespace="team", lorakeet_dev_deployment="smol", app_kubernetes_io_name="lorakeet"}
        values: 3+0x30
    alert_rule_test:
      - {alertname: LorakeetQueueGrowing, eval_time: 25m}

  - name: no pod becomes ready
    interval: 1m
    input_series:
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="desired"}
        values: 2+0x30
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="ready"}
        values: 0+0x30
    alert_rule_test:
      - {alertname: LorakeetNoReadyPod, eval_time: 5m}
      - alertname: LorakeetNoReadyPod
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, resource_namespace: team, deployment: smol, severity: critical}
            exp_annotations:
              summary: team/smol has no pod that takes requests.
              runbook: docs/runbook.md#lorakeetnoreadypod

  - name: one pod of two is ready
    interval: 1m
    input_series:
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="desired"}
        values: 2+0x30
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="ready"}
        values: 1+0x30
    alert_rule_test:
      - {alertname: LorakeetNoReadyPod, eval_time: 15m}

  - name: the deployment is scaled to zero
    interval: 1m
    input_series:
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="desired"}
        values: 0+0x30
      - series: lorakeet_operator_replicas{namespace="lorakeet-system", resource_namespace="team", deployment="smol", state="ready"}
        values: 0+0x30
    alert_rule_test:
      - {alertname: LorakeetNoReadyPod, eval_time: 15m}

  - name: the operator stops answering
    interval: 1m
    input_series:
      - series: up{app_kubernetes_io_name="lorakeet", app_kubernetes_io_component="operator"}
        values: 1+0x10 0+0x20
    alert_rule_test:
      - {alertname: LorakeetOperatorDown, eval_time: 10m}
      - alertname: LorakeetOperatorDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Lorakeet operator answers. Serving goes on, but nothing changes or scales.
              runbook: docs/runbook.md#lorakeetoperatordown

  - name: the operator's pod is gone
    interval: 1m
    input_series:
      - series: up{app_kubernetes_io_name="lorakeet", app_kubernetes_io_component="operator"}
        values: 1+0x10 stale
    alert_rule_test:
      - alertname: LorakeetOperatorDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Lorakeet operator answers. Serving goes on, but nothing changes or scales.
              runbook: docs/runbook.md#lorakeetoperatordown

  - name: a roll is stuck, and then mended
    interval: 1m
    input_series:
      - series: lorakeet_operator_roll_stalled{namespace="lorakeet-system", resource_namespace="team", deployment="smol"}
        values: 1+0x20 0+0x10
    alert_rule_test:
      - {alertname: LorakeetRollStuck, eval_time: 10m}
      - alertname: LorakeetRollStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, resource_namespace: team, deployment: smol, severity: warning}
            exp_annotations:
              summary: The roll of team/smol does not go on.
              runbook: docs/runbook.md#lorakeetrollstuck
      - {alertname: LorakeetRollStuck, eval_time: 25m}

  - name: a quarter of the requests fail
    interval: 1m
    input_series:
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="sql", result="success"}
        values: 0+180x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="sql", result="error"}
        values: 0+60x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="sql", result="rejected"}
        values: 0+6000x30
    alert_rule_test:
      - alertname: LorakeetErrorRateHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: critical}
            exp_annotations:
              summary: 25% of requests to team/smol fail.
              runbook: docs/runbook.md#lorakeeterrorratehigh

  - name: one request to a quiet deployment fails
    interval: 1m
    input_series:
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="sql", result="success"}
        values: 0+0x30
      - series: lorakeet_requests_total{namespace="team", lorakeet_dev_deployment="smol", adapter="sql", result="error"}
        values: 0 0 1+0x28
    alert_rule_test:
      - {alertname: LorakeetErrorRateHigh, eval_time: 6m}
      - {alertname: LorakeetErrorRateHigh, eval_time: 13m}

  - name: half of the first tokens are slow
    interval: 1m
    input_series:
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="5.0"}
        values: 0+5x30
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="10.0"}
        values: 0+10x30
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="+Inf"}
        values: 0+10x30
    alert_rule_test:
      - alertname: LorakeetFirstTokenSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: team, lorakeet_dev_deployment: smol, severity: warning}
            exp_annotations:
              summary: One request in ten to team/smol waits over 9s for its first token.
              runbook: docs/runbook.md#lorakeetfirsttokenslow

  - name: one first token in twenty is slow
    interval: 1m
    input_series:
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="5.0"}
        values: 0+19x30
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="10.0"}
        values: 0+20x30
      - series: lorakeet_time_to_first_token_seconds_bucket{namespace="team", lorakeet_dev_deployment="smol", le="+Inf"}
        values: 0+20x30
    alert_rule_test:
      - {alertname: LorakeetFirstTokenSlow, eval_time: 25m}

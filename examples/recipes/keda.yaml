# Scales gpu.yaml's deployment with KEDA, to one pod for 32 requests. Set `spec.replicas` there first.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: lorakeet.dev/v1alpha1, kind: InferenceDeployment, name: qwen}
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "32"
        query: |
          sum(vllm:num_requests_running{namespace="default", lorakeet_dev_deployment="qwen"}
            + vllm:num_requests_waiting{namespace="default", lorakeet_dev_deployment="qwen"})

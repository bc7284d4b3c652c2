# Scales gpu.yaml's deployment by its queue. Set `spec.replicas` there first: an HPA does not start
# from an absent count. prometheus-adapter must serve the metric for pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: lorakeet.dev/v1alpha1, kind: InferenceDeployment, name: qwen}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "4"}

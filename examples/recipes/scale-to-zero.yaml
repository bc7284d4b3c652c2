# No pod while idle, and up to four under load. The gateway holds requests while the first starts.
apiVersion: lorakeet.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: qwen
spec:
  model:
    source: hf://Qwen/Qwen2.5-7B-Instruct
  autoscaling: {minReplicas: 0, maxReplicas: 4}

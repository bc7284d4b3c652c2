# A 7B model on one GPU of 24 GB or more. It needs no token and no volume.
apiVersion: lorakeet.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: qwen
spec:
  model:
    source: hf://Qwen/Qwen2.5-7B-Instruct
    maxLength: 8192
  gpus: 1
  memory: 24Gi
  ephemeralStorage: 24Gi   # the download takes 15 GB of the node's disk
  podTemplate:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

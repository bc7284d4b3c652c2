# A gated 70B model over four 80 GB GPUs. The CPU limit and thread counts follow from `gpus`.
#
#   kubectl create secret generic hub-token --from-literal=HF_TOKEN=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: lorakeet.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: llama-70b
spec:
  model:
    source: hf://meta-llama/Llama-3.3-70B-Instruct
    secretRef: {name: hub-token}
    cacheClaim: models
    maxLength: 32768
  gpus: 4
  memory: 128Gi
  adapters:
    hostMemory: 64Gi
  # One pod at a time, since one node alone can mount the claim.
  updateStrategy: Replace

# A base model on CPUs, and the claim from which its adapters are read.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: adapters
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: lorakeet.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: smol
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 2048
  gpus: 0
  cpu: "2"
  memory: 4Gi
  adapters:
    claims: [adapters]
  # The claim attaches to one node, so a new pod elsewhere could not start beside the old one.
  updateStrategy: Replace

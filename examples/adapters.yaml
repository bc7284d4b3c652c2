# The two folders that train_adapters.py writes, at the top of the claim `adapters`.
apiVersion: lorakeet.dev/v1alpha1
kind: LoRAAdapter
metadata:
  name: pirate
spec:
  deploymentRef: {name: smol}
  source: pvc://adapters/pirate
---
apiVersion: lorakeet.dev/v1alpha1
kind: LoRAAdapter
metadata:
  name: json
spec:
  deploymentRef: {name: smol}
  source: pvc://adapters/json

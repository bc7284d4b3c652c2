# Onboards the team `search` on a shared deployment, in the namespace `serving`. docs/operator.md#tenants has the steps.
apiVersion: lorakeet.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: qwen
spec:
  model:
    source: hf://Qwen/Qwen2.5-7B-Instruct
  tenants:
    - name: search
      namespaces: [team-search]
      apiKeysSecretRef: {name: search-keys}   # in `serving`
      sources: ["s3://adapters/search/"]      # read with the pods' own identity
      weight: 1
      limits: {concurrentRequests: 64, tokensPerMinute: 100000, adapters: 100}

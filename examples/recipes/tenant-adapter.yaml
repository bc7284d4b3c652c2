# The team of tenants.yaml applies this in its namespace, `team-search`, and calls it as `search/sql`.
apiVersion: lorakeet.dev/v1alpha1
kind: LoRAAdapter
metadata:
  name: sql
spec:
  deploymentRef: {name: qwen, namespace: serving}
  source: s3://adapters/search/sql/v1
  sharedWith: [support]

# Sends a tenth of the requests for private-bucket.yaml's adapter to its next version.
# To promote that, move its source up to `source` and remove `canary`.
apiVersion: lorakeet.dev/v1alpha1
kind: LoRAAdapter
metadata:
  name: sql
spec:
  deploymentRef: {name: qwen}
  source: s3://example-adapters/sql/v1
  secretRef: {name: adapter-bucket}
  canary:
    source: s3://example-adapters/sql/v2
    percent: 10

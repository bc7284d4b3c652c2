# An adapter of gpu.yaml's model, from a bucket that needs keys.
apiVersion: v1
kind: Secret
metadata:
  name: adapter-bucket
  labels:
    # An adapter can use no Secret that lacks this label.
    lorakeet.dev/secret: credentials
stringData:
  AWS_ACCESS_KEY_ID: replace-me
  AWS_SECRET_ACCESS_KEY: replace-me
  AWS_REGION: eu-west-1
---
apiVersion: lorakeet.dev/v1alpha1
kind: LoRAAdapter
metadata:
  name: sql
spec:
  deploymentRef: {name: qwen}
  source: s3://example-adapters/sql/v1
  secretRef: {name: adapter-bucket}

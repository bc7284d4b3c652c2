# The operator, gateways and servers call pods by their IPs, and Istio's sidecars give such a call mTLS only if a
# headless Service covers the pod. Under STRICT, add this for each deployment, and give the operator a sidecar.
# It has not been run under Istio.
apiVersion: v1
kind: Service
metadata:
  name: qwen-mesh
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {lorakeet.dev/deployment: qwen}
  ports:
    # Not named `http`: Istio would then route by the Host header, which here is an IP.
    - {name: serving, port: 8000}
    - {name: private, port: 8080}

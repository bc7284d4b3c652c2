"""The load balancer behind a deployment's URL. Any pod can serve any adapter; it picks the fastest."""

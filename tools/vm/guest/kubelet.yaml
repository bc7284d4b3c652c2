apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS: [10.0.2.15]
clusterDomain: cluster.local
makeIPTablesUtilChains: false
# Its port is forwarded only to the host's loopback.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# Both are a minute by default, which tests would spend waiting for a Secret's update and for an eviction.
syncFrequency: 10s
volumeStatsAggPeriod: 15s

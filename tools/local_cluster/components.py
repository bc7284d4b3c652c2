"""The command line of each of a cluster's processes. All run in `Layout.state`."""

import sys

from tools.local_cluster.layout import API_PORT, PROMETHEUS_PORT, Layout
from tools.programs import ROOT, program

# etcd asks nobody for a password, so it listens on a socket file in a private folder.
_ETCD = "unix://etcd:2379"
_ETCD_PEER = "unix://etcd:2380"

_CONTROLLERS = [
    "*",
    # The local node sends no heartbeats.
    "-node-lifecycle-controller",
    # Endpoints may not be loopback addresses, so these would only fail and retry.
    "-endpoints-controller",
    "-endpointslice-controller",
    "-endpointslice-mirroring-controller",
]


def etcd(layout: Layout) -> list[str]:
    return [
        str(program("etcd")),
        f"--data-dir={layout.state / 'etcd'}",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        f"--listen-peer-urls={_ETCD_PEER}",
        f"--initial-advertise-peer-urls={_ETCD_PEER}",
        f"--initial-cluster=default={_ETCD_PEER}",
        "--enable-grpc-gateway=false",
        "--unsafe-no-fsync",
    ]


def api_server(layout: Layout) -> list[str]:
    return [
        str(program("kube-apiserver")),
        f"--etcd-servers={_ETCD}",
        f"--bind-address={layout.address}",
        f"--advertise-address={layout.address}",
        f"--secure-port={API_PORT}",
        f"--cert-dir={layout.state}",
        "--endpoint-reconciler-type=none",
        f"--service-cluster-ip-range={layout.service_range}",
        "--authorization-mode=RBAC",
        # As OpenShift has it, so that RBAC which passes here passes there.
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=https://kubernetes.default.svc",
        # The server makes this key for TLS before it reads it for signing.
        f"--service-account-key-file={layout.key}",
        f"--service-account-signing-key-file={layout.key}",
        "--kubelet-preferred-address-types=InternalIP",
    ]


def controller_manager(layout: Layout) -> list[str]:
    return [
        str(program("kube-controller-manager")),
        *_client_flags(layout),
        f"--controllers={','.join(_CONTROLLERS)}",
        f"--root-ca-file={layout.certificate}",
        "--flex-volume-plugin-dir=plugins",
    ]


def scheduler(layout: Layout) -> list[str]:
    return [str(program("kube-scheduler")), *_client_flags(layout)]


def node(layout: Layout) -> list[str]:
    return [sys.executable, "-m", "tools.local_cluster.node", str(layout.folder), layout.network]


def prometheus(layout: Layout) -> list[str]:
    return [
        str(program("prometheus")),
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=prometheus",
        f"--web.listen-address={layout.address}:{PROMETHEUS_PORT}",
    ]


def prometheus_config(layout: Layout) -> str:
    template = (ROOT / "tools/local_cluster/prometheus.yaml").read_text()
    return template.replace("KUBECONFIG", str(layout.kubeconfig))


def _client_flags(layout: Layout) -> list[str]:
    return [
        f"--kubeconfig={layout.kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=200",
    ]

"""Where one cluster keeps its files and which addresses are its own."""

import contextlib
import json
import socket
from dataclasses import dataclass
from pathlib import Path

from tools.programs import ToolError

NODE_NAME = "local"
API_PORT = 6443
KUBELET_PORT = 10250
PROMETHEUS_PORT = 9090
_RESERVATION_PORT = 6442


@dataclass(frozen=True)
class Layout:
    folder: Path
    network: str
    """The first two numbers of the cluster's addresses, such as `127.64`."""

    @property
    def address(self) -> str:
        """Of the control plane, the node and Prometheus."""
        return f"{self.network}.0.1"

    @property
    def api_url(self) -> str:
        return f"https://{self.address}:{API_PORT}"

    @property
    def service_range(self) -> str:
        return f"{self.network}.16.0/20"

    @property
    def pod_range(self) -> str:
        return f"{self.network}.128.0/17"

    @property
    def certificate(self) -> Path:
        """The API server's own, followed by the authority that signed it."""
        return self.state / "apiserver.crt"

    @property
    def key(self) -> Path:
        return self.state / "apiserver.key"

    @property
    def token(self) -> Path:
        return self.state / "admin-token"

    @property
    def stand_ins(self) -> Path:
        return self.state / "stand-ins.json"

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def pods(self) -> Path:
        return self.folder / "pods"

    def claim(self, namespace: str, name: str) -> Path:
        return self.folder / "volumes" / namespace / name

    def write_kubeconfig(self, path: Path, token: str, namespace: str = "default") -> None:
        cluster = {"server": self.api_url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "local", "user": "local", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": context}],
            "current-context": "local",
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))


def reserve_network() -> tuple[str, socket.socket]:
    """A loopback /16 that no other cluster uses for as long as the socket stays open."""
    for number in range(64, 255):
        with contextlib.suppress(OSError):
            return f"127.{number}", socket.create_server((f"127.{number}.0.1", _RESERVATION_PORT))
    raise ToolError(
        f"the local cluster needs Linux's whole loopback range, with port {_RESERVATION_PORT} free"
    )

"""What server pods and gateway pods have in common."""

from dataclasses import dataclass

from lorakeet_operator.render import metadata
from lorakeet_operator.render.merge import InvalidSpecError, check_depth, merge
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

PRE_STOP_SECONDS = 5
"""A terminating pod keeps serving this long, so that Services drop it and peers can copy its adapters."""

TOKEN_KEY = "token"
TOKEN_FILE = f"/etc/lorakeet/admin/{TOKEN_KEY}"


@dataclass(frozen=True)
class Mount:
    name: str
    path: str
    volume: Json
    read_only: bool = True

    @property
    def in_container(self) -> Json:
        return {"name": self.name, "mountPath": self.path, "readOnly": self.read_only}

    @property
    def in_pod(self) -> Json:
        return {"name": self.name} | self.volume


def secret_mount(name: str, secret: str, key: str | None = None) -> Mount:
    items = {"items": [{"key": key, "path": key}]} if key else {}
    return Mount(name, f"/etc/lorakeet/{name}", {"secret": {"secretName": secret} | items})


def probe(path: str, port: str, period: int, failures: int, timeout: int) -> Json:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "failureThreshold": failures,
        "timeoutSeconds": timeout,
    }


def escape_variables(text: str) -> str:
    """Keeps the kubelet from reading `$(NAME)` in an argument as a variable."""
    return text.replace("$", "$$")


def template(
    deployment: InferenceDeployment,
    settings: Settings,
    component: names.Component,
    container: Json,
    mounts: list[Mount],
    metrics_port: int,
) -> Json:
    """A pod that passes the restricted Pod Security level and drains before it ends."""
    mounts = [
        secret_mount("admin", names.token_secret(deployment.metadata.name), TOKEN_KEY),
        Mount("tmp", "/tmp", {"emptyDir": {}}, read_only=False),
        *mounts,
    ]
    shared = {
        "name": component,
        "imagePullPolicy": settings.image_pull_policy,
        "env": [
            {"name": "LORAKEET_HOST", "value": settings.any_address},
            {"name": "LORAKEET_LOG_FORMAT", "value": settings.log_format},
            *container.get("env", []),
        ],
        "volumeMounts": [mount.in_container for mount in mounts],
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    own = metadata.selector(deployment, component)
    return {
        "metadata": {
            "labels": metadata.labels(deployment) | own,
            "annotations": {
                "prometheus.io/scrape": "true",
                "prometheus.io/port": str(metrics_port),
                "prometheus.io/path": "/metrics",
                "kubectl.kubernetes.io/default-container": component,
            },
        },
        "spec": {
            "containers": [container | shared],
            "volumes": [mount.in_pod for mount in mounts],
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "automountServiceAccountToken": False,
            # A Service named `lorakeet` would otherwise set LORAKEET_PORT.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": PRE_STOP_SECONDS + deployment.spec.drain_seconds + 10,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    }


def apply_overrides(base: Json, override: Json, path: str, fixed: Json) -> Json:
    """Merges the user's template into `base`, then restores the metadata in `fixed`, which the operator
    needs.
    """
    check_depth(override, path)
    pod: Json = merge(merge(base, override, path), {"metadata": fixed}, path)
    if not pod.get("spec", {}).get("containers"):
        raise InvalidSpecError(f"{path} cannot remove the pod's containers")
    # A merge replaces lists whole, and a server that lost its arguments would require no API key.
    own = base["spec"]["containers"][0]
    if pod["spec"]["containers"][0].get("args") != own["args"]:
        raise InvalidSpecError(
            f"{path} cannot replace the args of container {own['name']}. "
            "Give the server more in spec.engine.extraArgs, and the gateway in LORAKEET_* variables"
        )
    return pod

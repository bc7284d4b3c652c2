"""The pod that runs `lorakeet-operator gateway`."""

from lorakeet_operator.render import metadata, pod
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings


def gateway_template(deployment: InferenceDeployment, settings: Settings, servers_url: str) -> Json:
    gateway = deployment.spec.routing.gateway
    container = {
        "image": settings.operator_image,
        "command": ["lorakeet-operator", "gateway"],
        "args": [
            f"--servers={servers_url}",
            f"--admin-token-file={pod.TOKEN_FILE}",
            f"--hold-seconds={gateway.hold_seconds}",
            f"--drain-seconds={deployment.spec.drain_seconds}",
        ],
        "ports": [
            {"name": "http", "containerPort": names.PORT},
            {"name": "private", "containerPort": names.PRIVATE_PORT},
        ],
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"cpu": "1", "memory": "512Mi"},
        },
        "startupProbe": pod.probe("/healthz", "private", period=1, failures=120, timeout=2),
        "readinessProbe": pod.probe("/ready", "private", period=2, failures=3, timeout=2),
        "livenessProbe": pod.probe("/healthz", "private", period=10, failures=6, timeout=5),
    }
    template = pod.template(deployment, settings, "gateway", container, [], names.PRIVATE_PORT)
    # Its emptyDir would otherwise keep cluster-autoscaler from ever removing the node.
    template["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "true"
    own = metadata.selector(deployment, "gateway")
    template["spec"]["topologySpreadConstraints"] = [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": own},
        }
    ]
    return pod.apply_overrides(
        template, gateway.pod_template, "spec.routing.gateway.podTemplate", {"labels": own}
    )

"""The kinds of object that the operator reads and writes."""

from dataclasses import dataclass

from lorakeet_operator.resources import names


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str
    selector: str = names.DEPLOYMENT_LABEL
    """The operator lists and watches only the objects that match."""

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"/{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


INFERENCE_DEPLOYMENT = Kind(
    "InferenceDeployment", f"{names.GROUP}/{names.VERSION}", "inferencedeployments", ""
)
ADAPTER = Kind("LoRAAdapter", f"{names.GROUP}/{names.VERSION}", "loraadapters", "")
POD = Kind("Pod", "v1", "pods")
SECRET = Kind("Secret", "v1", "secrets", names.SECRET_LABEL)
SERVICE = Kind("Service", "v1", "services")
DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments")
DISRUPTION_BUDGET = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
NETWORK_POLICY = Kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies")
INFERENCE_POOL = Kind("InferencePool", "inference.networking.k8s.io/v1", "inferencepools")
CLAIM = Kind("PersistentVolumeClaim", "v1", "persistentvolumeclaims", "")
EVENT = Kind("Event", "v1", "events", "")

WORKLOAD = (SERVICE, DEPLOYMENT, DISRUPTION_BUDGET, NETWORK_POLICY, INFERENCE_POOL)
"""Rendered from a resource's spec, and deleted when it no longer asks for them."""
LISTED = (INFERENCE_DEPLOYMENT, ADAPTER, POD, SECRET, *WORKLOAD)
WATCHED = tuple(kind for kind in LISTED if kind is not INFERENCE_POOL)
"""InferencePools are listed periodically but not watched: their CRD may be absent, or be installed later."""
BY_NAME = {kind.name: kind for kind in LISTED}

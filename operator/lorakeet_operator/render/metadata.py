"""The labels and the owner of everything that the operator makes."""

from lorakeet_operator import kinds
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json


def selector(deployment: InferenceDeployment, component: names.Component) -> dict[str, str]:
    return {names.DEPLOYMENT_LABEL: deployment.metadata.name, names.COMPONENT_LABEL: component}


def labels(deployment: InferenceDeployment) -> dict[str, str]:
    return {
        names.DEPLOYMENT_LABEL: deployment.metadata.name,
        "app.kubernetes.io/name": "lorakeet",
        "app.kubernetes.io/managed-by": "lorakeet-operator",
    }


def owned(
    deployment: InferenceDeployment, kind: kinds.Kind, name: str, more_labels: dict[str, str] | None = None
) -> Json:
    """An object with no content yet, which Kubernetes deletes when `deployment` goes."""
    owner = {
        "apiVersion": kinds.INFERENCE_DEPLOYMENT.api_version,
        "kind": kinds.INFERENCE_DEPLOYMENT.name,
        "name": deployment.metadata.name,
        "uid": deployment.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": {
            "name": name,
            "namespace": deployment.metadata.namespace,
            "labels": labels(deployment) | (more_labels or {}),
            "ownerReferences": [owner],
        },
    }

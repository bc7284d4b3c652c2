"""The labels, annotations, ports and object names that users and pods rely on."""

import hashlib
from typing import Literal

GROUP = "lorakeet.dev"
VERSION = "v1alpha1"

DEPLOYMENT_LABEL = f"{GROUP}/deployment"
COMPONENT_LABEL = "app.kubernetes.io/component"
SECRET_LABEL = f"{GROUP}/secret"
"""`credentials` on a Secret that adapters may use, `internal` on the operator's own."""

REFRESH_ANNOTATION = f"{GROUP}/refresh"
"""Changing its value resolves the resource's sources again, to take what they hold now."""
BASE_ANNOTATION = f"{GROUP}/base"
"""On a server pod: the key of its base model's pin in the catalog Secret."""

PORT = 8000
PRIVATE_PORT = 8080

Component = Literal["server", "gateway"]


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def gateway(name: str) -> str:
    return _suffixed(name, "gateway")


def pods_service(name: str) -> str:
    return _suffixed(name, "pods")


def catalog_secret(name: str) -> str:
    return _suffixed(name, "lorakeet-catalog")


def token_secret(name: str) -> str:
    return _suffixed(name, "lorakeet-admin")


def _suffixed(name: str, suffix: str) -> str:
    """Returns NAME-SUFFIX as a DNS label. A name that must be truncated gets a hash, to stay unique."""
    if len(whole := f"{name}-{suffix}") <= 63:
        return whole
    tail = f"-{digest(name)}-{suffix}"
    return name[: 63 - len(tail)] + tail

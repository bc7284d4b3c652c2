"""What a pod's variables and files are made from: Secrets, ConfigMaps, Services and the pod itself."""

import base64
import math
import re
from dataclasses import dataclass, field
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from tools.local_cluster.node import Json
from tools.local_cluster.node.api import Informer

CAPACITY = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "4Ti", "pods": "250"}
"""What the node tells the scheduler, whatever the machine: tests run many pods that mostly idle."""


class ContainerWaitingError(Exception):
    """Why a container cannot start now, in the kubelet's terms."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.waiting = {"reason": reason, "message": message}


@dataclass
class Sources:
    secrets: Informer = field(default_factory=lambda: Informer("secrets", "type!=helm.sh/release.v1"))
    config_maps: Informer = field(default_factory=lambda: Informer("configmaps"))
    services: Informer = field(default_factory=lambda: Informer("services"))

    def read(self, kind: str, pod: Json, reference: Json, keys: list[str] | None = None) -> dict[str, bytes]:
        """The data of a `secret` or a `configMap`: all of it, or those keys."""
        name = reference.get("name") or reference["secretName"]
        mirror = self.secrets if kind == "secret" else self.config_maps
        item = mirror.items.get((pod["metadata"]["namespace"], name))
        data = _decode(kind, item or {})
        if not reference.get("optional"):
            if item is None:
                raise ContainerWaitingError(
                    "CreateContainerConfigError", f'{kind.lower()} "{name}" not found'
                )
            if missing := set(keys or ()) - set(data):
                raise ContainerWaitingError(
                    "CreateContainerConfigError", f"no key {min(missing)} in {kind} {name}"
                )
        return {key: value for key, value in data.items() if keys is None or key in keys}


def _decode(kind: str, item: Json) -> dict[str, bytes]:
    text, binary = ({}, item.get("data")) if kind == "secret" else (item.get("data"), item.get("binaryData"))
    encoded = {key: value.encode() for key, value in (text or {}).items()}
    return encoded | {key: base64.b64decode(value) for key, value in (binary or {}).items()}


def downward(pod: Json, selector: Json, container_name: str = "") -> str:
    """The value of a `fieldRef` or a `resourceFieldRef`."""
    if "fieldRef" in selector:
        value = pod
        for quoted, plain in re.findall(r"\['(.+)'\]|(\w+)", selector["fieldRef"]["fieldPath"]):
            value = value.get(quoted or plain, {})
        if isinstance(value, dict):
            return "\n".join(f'{key}="{text}"' for key, text in sorted(value.items()))
        return str(value)
    reference = selector["resourceFieldRef"]
    name = reference.get("containerName") or container_name
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    resources = next(container for container in containers if container["name"] == name)["resources"]
    bound, resource = reference["resource"].split(".")
    amount = resources.get(bound, {}).get(resource, CAPACITY[resource] if bound == "limits" else 0)
    return str(
        math.ceil(parse_quantity(amount) / (parse_quantity(reference.get("divisor", 1)) or Decimal(1)))
    )

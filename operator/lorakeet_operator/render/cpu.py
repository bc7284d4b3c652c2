"""A server container's CPU request, limit and thread counts, computed after `podTemplate` is merged."""

import contextlib
import math
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from lorakeet.common import cpu
from lorakeet_operator.render.merge import InvalidSpecError
from lorakeet_operator.resources.deployment import DeploymentSpec
from lorakeet_operator.resources.fields import Json


@dataclass(frozen=True)
class Cpu:
    request: str
    limit: str
    budget: cpu.Budget


def resolve_cpu(spec: DeploymentSpec, container: Json) -> Cpu:
    resources = container.get("resources", {})
    request = resources.get("requests", {}).get("cpu") or spec.cpu_request
    limit = resources.get("limits", {}).get("cpu") or spec.cpu
    if limit is None:
        limit = max(cpu.default_cores(spec.gpus, spec.ranks), request or 0, key=_cores)
    environment = {item["name"]: str(item.get("value", "")) for item in container.get("env", [])}
    budget = cpu.budget(_cores(limit), spec.ranks, spec.threads, environment)
    return Cpu(str(request or limit), str(limit), budget)


def with_cpu(container: Json, resolved: Cpu) -> Json:
    resources = container.get("resources", {})
    env = container.get("env", [])
    # A `valueFrom` variable has no value that the operator can read, so it is left alone.
    indirect = {item["name"] for item in env if "valueFrom" in item}
    derived = {name: value for name, value in resolved.budget.environment.items() if name not in indirect}
    return container | {
        "resources": resources
        | {
            "requests": resources.get("requests", {}) | {"cpu": resolved.request},
            "limits": resources.get("limits", {}) | {"cpu": resolved.limit},
        },
        "env": [item for item in env if item["name"] not in derived]
        + [{"name": name, "value": value} for name, value in derived.items()],
    }


def _cores(quantity: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (cores := float(parse_quantity(str(quantity)))) < math.inf:
            return cores
    raise InvalidSpecError(f"spec.podTemplate: {quantity!r} is no CPU quantity. Write 2 or 500m")

"""CustomResourceDefinitions from the typed models."""

from typing import Any

from pydantic import BaseModel

from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import LoRAAdapter
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json, rules


def definitions() -> list[Json]:
    deployment = _definition(
        InferenceDeployment,
        short_name="infd",
        columns=[
            _column("Ready", _condition("Ready", "status")),
            _column("Reason", _condition("Ready", "reason")),
            _column("Desired", ".status.desiredReplicas", "integer"),
            _column("Available", ".status.readyReplicas", "integer"),
            _column("URL", ".status.url"),
            _column("Model", ".spec.model.source", wide=True),
            _column("Throttled", _condition("CPUThrottled", "status"), wide=True),
        ],
        subresources={
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            }
        },
        checks=rules(
            (
                "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')",
                "a Service takes this name: write at most 63 lower-case letters, digits and '-', "
                "and start with a letter",
            )
        ),
    )
    adapter = _definition(
        LoRAAdapter,
        short_name="lora",
        columns=[
            _column("Deployment", ".spec.deploymentRef.name"),
            _column("Ready", _condition("Ready", "status")),
            _column("Reason", _condition("Ready", "reason")),
            _column("Serving", _condition("Serving", "status")),
            _column("Rank", ".status.rank", "integer"),
            _column("Warm", ".status.warmReplicas", "integer"),
            _column("Canary%", ".status.canaryPercent", "integer"),
            _column("Served-As", ".status.servedName", wide=True),
            _column("Tenant", ".status.tenant", wide=True),
            _column("Revision", ".status.revision", wide=True),
        ],
        subresources={},
        checks={},
    )
    return [deployment, adapter]


def _definition(
    model: type[BaseModel], short_name: str, columns: list[Json], subresources: Json, checks: Json
) -> Json:
    kind = model.__name__
    whole = model.model_json_schema()
    schema: Json = _structural(whole, whole["$defs"]) | {"required": ["spec"]} | checks
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    # kstatus takes an object with no observedGeneration for one that is finished.
    schema["properties"]["status"]["default"] = {"observedGeneration": -1}
    shared = [
        _column("Age", ".metadata.creationTimestamp", "date"),
        _column("Message", _condition("Ready", "message"), wide=True),
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": f"{kind.lower()}s",
                "singular": kind.lower(),
                "shortNames": [short_name],
                "categories": ["lorakeet"],
            },
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}} | subresources,
                    "additionalPrinterColumns": columns + shared,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _structural(schema: Json, shared: Json) -> Json:
    """Pydantic's JSON Schema as Kubernetes takes it: no references, no nulls and no titles."""
    if options := schema.get("anyOf"):
        (only,) = (option for option in options if option.get("type") != "null")
        return _structural(only | _without(schema, "anyOf"), shared)
    if reference := schema.get("$ref"):
        return _structural(shared[reference.rpartition("/")[2]] | _without(schema, "$ref"), shared)
    result = _without(schema, "title", "$defs", "default")
    if "const" in result:
        result["enum"] = [result.pop("const")]
    if "description" in result:
        result["description"] = " ".join(result["description"].split())
    if "items" in result:
        result["items"] = _structural(result["items"], shared)
    if "properties" in result:
        result["properties"] = {key: _structural(one, shared) for key, one in result["properties"].items()}
    if schema.get("default") not in (None, [], {}, ""):
        # The API server fills an empty object with its fields' own defaults.
        result["default"] = {} if "properties" in result else schema["default"]
    return result


def _without(schema: Json, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _condition(name: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{name}")].{field}'

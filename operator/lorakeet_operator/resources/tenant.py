"""An entry of an InferenceDeployment's `spec.tenants`. Docstrings become the CRD's descriptions."""

from typing import Annotated

from pydantic import Field

from lorakeet.common.sources import MAX_LENGTH
from lorakeet_operator.resources.fields import Label, Model, Reference, rules

MAX_TENANTS = 500

# The API server compares a whole number with `minimum` rounded down, and so would let 0 pass.
_WEIGHT = rules(("self >= 0.01", "write a weight of at least 0.01"))


class TenantLimits(Model):
    concurrent_requests: int | None = Field(default=None, ge=1, le=1_000_000)
    """Requests under way at once, over all pods."""
    tokens_per_minute: int | None = Field(default=None, ge=1, le=1_000_000_000_000)
    """Prompt and output tokens, over all pods."""
    adapters: int | None = Field(default=None, ge=0, le=10_000)
    """LoRAAdapters. Past it, the youngest report `AdapterLimitReached`."""


class TenantSpec(Model):
    name: Label
    """Its name in metrics and in `sharedWith`. Adapters of its namespaces are served as `NAME/ADAPTER`."""
    namespaces: list[Label] = Field(default=[], max_length=64)
    """LoRAAdapters there may attach, and belong to this tenant. A namespace has one tenant."""
    api_keys_secret_ref: Reference | None = None
    """A Secret in the deployment's namespace, each of whose values is one of the tenant's API keys."""
    sources: list[Annotated[str, Field(max_length=MAX_LENGTH)]] = Field(default=[], max_length=32)
    """Prefixes, such as `s3://adapters/search/`, that its adapters may read with the pods' own identity and
    claims. Elsewhere they read only what their own Secret opens."""
    weight: float = Field(default=1, ge=0.01, le=1000, json_schema_extra=_WEIGHT)
    """Its share of a busy pod, relative to the other tenants'."""
    limits: TenantLimits = TenantLimits()
    """A limit that is absent does not apply."""


Tenants = Annotated[
    list[TenantSpec],
    Field(
        max_length=MAX_TENANTS,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    ),
]

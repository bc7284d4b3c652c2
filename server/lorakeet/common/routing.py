"""What a gateway learns from server pods, and what it tells the operator.

Both routes need `Authorization: Bearer <admin token>`.

    on a server pod               GET /admin/occupancy  -> Occupancy
    on a gateway's private port   PUT /admin/pods       Pods -> Demand
"""

from pydantic import BaseModel

VIA_GATEWAY = "1.1 lorakeet-gateway"
"""In the `Via` header of every request that a gateway forwards."""
PEER_HEADER = "X-Lorakeet-Peer"
"""In a gateway's probe: the URL of another pod, so that pods which share limits find each other."""
ADDRESS_ONLY = "address-only"
"""A query parameter of a gateway that is only looking for pods. The answer leaves out the adapters."""


class Occupancy(BaseModel):
    """How busy one server pod is, and what it can serve at once."""

    url: str
    """The pod's own address, even when it was reached through a Service."""
    ready: bool
    catalog_number: int | None = None
    requests: int = 0
    """Running and waiting."""
    models: list[str] = []
    """The base model's names, and those of adapters that are in memory or are to be kept there."""
    has_tenants: bool = False
    """It tells tenants apart. A pod of a release before tenants, or with an earlier catalog, does not."""


class Pods(BaseModel):
    urls: list[str]
    """Server pods that have an address and are not being deleted. The gateway asks each if it is ready."""
    key_owners: dict[str, str] | None = None
    """`Tenancy.key_owners()`, or None without tenants. No other key is held for a pod."""


class Demand(BaseModel):
    """One gateway's current load, which the operator uses for autoscaling."""

    held: int
    """Requests that wait for a pod. No pod counts them."""
    in_flight: int
    """Requests being proxied. The pods' reports count them too."""
    idle_seconds: float
    """The time since its last inference request ended, or since it started. 0 while one is in progress."""
    pods: list[str]
    """The URLs that it routes to now."""

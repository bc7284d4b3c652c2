"""Which adapters a deployment takes: by the grant of their namespace, their name, and their tenant's limit.

These messages go to an adapter's own namespace. So they say nothing of other tenants, and to a namespace with
no grant nothing of the deployment.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from lorakeet.common.catalog import Entry
from lorakeet.common.sources import covers
from lorakeet.common.tenants import Tenancy
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter
from lorakeet_operator.resources.tenant import TenantSpec

NOT_GRANTED = Cause(
    "NotGranted",
    "No InferenceDeployment at spec.deploymentRef grants this namespace. Correct the reference, or ask that "
    "deployment's owner to list this namespace in spec.tenants.",
)
"""The same whether or not the deployment exists."""


def exclusions(
    adapters: Iterable[LoRAAdapter],
    accesses: Mapping[str, Access],
    base_names: Sequence[str],
    tenants: Sequence[TenantSpec],
) -> dict[str, Cause]:
    """Why each adapter that is not taken is not, by its UID.

    `adapters` are sorted oldest first. `accesses` has the namespaces that may attach.
    """
    tenant_names = {tenant.name for tenant in tenants}
    holders: dict[str, LoRAAdapter | None] = dict.fromkeys(base_names)
    counts = Counter[str]()
    excluded = {}
    for adapter in adapters:
        uid = adapter.metadata.uid
        if (access := accesses.get(adapter.metadata.namespace)) is None:
            excluded[uid] = NOT_GRANTED
            continue
        name, tenant = access.served_name(adapter), access.tenant_name
        prefix, slash, _ = name.partition("/")
        limit = access.tenant.limits.adapters if access.tenant else None
        if slash and prefix != tenant and prefix in tenant_names:
            excluded[uid] = _name_conflict(name, f"tenant {prefix}")
        elif name in holders:
            excluded[uid] = _name_conflict(name, _describe_holder(holders[name], adapter))
        elif limit is not None and counts[tenant] >= limit:
            excluded[uid] = Cause(
                "AdapterLimitReached",
                f"Tenant {tenant} may have {limit} adapters on this deployment, and older ones take all. "
                "Delete one, or ask the deployment's owner to raise limits.adapters.",
            )
        else:
            holders[name] = adapter
            counts[tenant] += 1
    return excluded


def vouched(
    checked: CheckedRevision | None, access: Access, entry: Entry | None, tenancy: Tenancy | None
) -> CheckedRevision | None:
    """Marks a tenant's revision as unproven, unless the stored catalog shows that the tenant could read it.

    Pods serve any pin of the catalog from their caches, and whoever administers a namespace can write a pin
    into a status. `entry` is the catalog's for the adapter's name, and `tenancy` is that catalog's: what
    was read by a right that has since been withdrawn must be read again.
    """
    if checked is None or access.tenant is None:
        return checked
    versions = entry.versions if entry and entry.tenant == access.tenant.name else []
    tenants = tenancy.tenants if tenancy else []
    earlier_sources = next((one.sources for one in tenants if one.name == access.tenant.name), [])
    pins = [(one.source, one.pin.revision, one.pin.locator) for one in versions]
    if (checked.source, checked.revision, checked.locator) in pins and (
        access.is_granted(checked.source) or not covers(earlier_sources, checked.source)
    ):
        return checked
    return checked.model_copy(update={"checked_on": ""})


def _name_conflict(name: str, holder: str) -> Cause:
    return Cause("NameConflict", f"The name {name} belongs to {holder}. Set another spec.servedName.")


def _describe_holder(holder: LoRAAdapter | None, loser: LoRAAdapter) -> str:
    """Two adapters that claim one name are of one tenant, so each may learn of the other."""
    if holder is None:
        return "the base model"
    namespace = holder.metadata.namespace
    where = "" if namespace == loser.metadata.namespace else f" in namespace {namespace}"
    return f"the older LoRAAdapter {holder.metadata.name}{where}"

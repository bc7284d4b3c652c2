"""From a request's key to its caller, and what that caller may reach."""

from collections.abc import Callable, Sequence

from lorakeet.api.keys import ApiKeys
from lorakeet.common.catalog import Entry
from lorakeet.common.tenants import Limits, Tenancy, Tenant


class Caller:
    """A tenant, or with no `tenant` someone who has full access."""

    def __init__(self, tenant: Tenant | None = None) -> None:
        self.tenant = tenant.name if tenant else ""
        self.weight = tenant.weight if tenant else 1.0
        self.limits = tenant.limits if tenant else Limits()
        self._granted = frozenset(tenant.adapters if tenant else ["*"])

    def owns(self, entry: Entry | None) -> bool:
        """Only an owner is told an adapter's source. None stands for the base model."""
        return not self.tenant or (entry is not None and entry.tenant == self.tenant)

    def may_call(self, entry: Entry) -> bool:
        return (
            entry.tenant == self.tenant
            or entry.name in self._granted
            or "*" in self._granted
            or self.tenant in entry.shared_with
            or "*" in entry.shared_with
        )


FULL_ACCESS = Caller()


class Callers:
    """With no tenants and no keys, everyone has full access."""

    def __init__(self, keys: ApiKeys) -> None:
        self.keys = keys
        self.tenancy: Tenancy | None = None
        self.listeners: list[Callable[[Tenancy | None], None]] = []
        self._by_digest: dict[str, Caller] = {}

    def apply(self, tenancy: Tenancy | None) -> None:
        if tenancy == self.tenancy:
            return
        self.tenancy, self._by_digest = tenancy, {}
        if tenancy:
            callers = {"": FULL_ACCESS} | {tenant.name: Caller(tenant) for tenant in tenancy.tenants}
            self._by_digest = {digest: callers[name] for digest, name in tenancy.key_owners().items()}
        for listener in self.listeners:
            listener(tenancy)

    def identify(self, digests: Sequence[str]) -> Caller | None:
        """The caller of the first valid key."""
        if not self.tenancy and not self.keys.required:
            return FULL_ACCESS
        folder_replaced = self.tenancy and self.tenancy.full_access is not None
        for digest in digests:
            if caller := self._by_digest.get(digest):
                return caller
            if digest in (self.keys.given if folder_replaced else self.keys.digests()):
                return FULL_ACCESS
        return None

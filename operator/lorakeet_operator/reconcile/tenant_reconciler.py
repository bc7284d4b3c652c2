"""Keeps one deployment's `TenantPlan` up to date with its spec and its Secrets of API keys."""

from collections.abc import Callable

from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.tenants import TenantPlan, key_secret_names, plan_tenants, reach_problem
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.secret_watch import SecretWatch
from lorakeet_operator.render.secrets import StoredCatalog
from lorakeet_operator.resources.deployment import InferenceDeployment


class TenantReconciler:
    def __init__(
        self, context: Context, namespace: str, stored: StoredCatalog, enqueue: Callable[[], None]
    ) -> None:
        self.plan = TenantPlan(stored.notes.tenants, stored.catalog.tenancy)
        self._scopes = context.scopes
        self._secrets = SecretWatch(context.kube, namespace, enqueue)
        self._inputs: object = None

    @property
    def is_syncing(self) -> bool:
        """Some tenant's adapters are not in the cache yet. A catalog built now would leave them out."""
        scopes = self._scopes
        return any(scopes.is_syncing(one) and not scopes.why_unread(one) for one in self.plan.by_namespace)

    async def reconcile(self, deployment: InferenceDeployment) -> bool:
        """Returns whether the plan was made anew."""
        secrets = await self._secrets.read(key_secret_names(deployment.spec, self.plan.accepted))
        if (inputs := (deployment.metadata.generation, secrets)) == self._inputs:
            return False
        self.plan, self._inputs = plan_tenants(deployment.spec, self.plan, secrets), inputs
        return True

    def problem(self, servers: list[ServerPod]) -> Cause | None:
        if self.plan.accepted is None:
            return None
        unread = {one: why for one in self.plan.by_namespace if (why := self._scopes.why_unread(one))}
        outdated = [one.name for one in servers if one.ready and one.report and not one.knows("tenants")]
        return self.plan.problem or reach_problem(unread, outdated)

    def close(self) -> None:
        self._secrets.close()

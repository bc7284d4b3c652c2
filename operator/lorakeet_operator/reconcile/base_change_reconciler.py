"""While the base model is changing, has the old pods check every served adapter against the new one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lorakeet.common.sources import InvalidSourceError
from lorakeet_operator import kinds
from lorakeet_operator.plan.access import claim_of, credentials_in
from lorakeet_operator.plan.base_change import Fitness, assess_fitness, base_key_of, hold_cause
from lorakeet_operator.plan.checks import BASE_UNUSABLE, NewBase
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.reconcile.adapter_checker import AdapterChecker
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.reconcile.secret_watch import SecretWatch
from lorakeet_operator.render.secrets import OldBase
from lorakeet_operator.render.server import with_claim
from lorakeet_operator.resources.adapter import CheckedRevision
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json

_CLAIM_RETRY_SECONDS = 3


@dataclass(frozen=True)
class Hold:
    """Keeps the servers on the old base."""

    template: Json
    cause: Cause


class BaseChangeReconciler:
    def __init__(
        self, context: Context, namespace: str, pod_set: PodSet, enqueue: Callable[[], None]
    ) -> None:
        self._kube = context.kube
        self._namespace = namespace
        self._pod_set = pod_set
        self._checker = AdapterChecker(pod_set, enqueue)
        self._secrets = SecretWatch(context.kube, namespace, enqueue)
        self._base: NewBase | Cause | None = None
        self._claim_found: str | None = None
        self.fitness: dict[str, Fitness] = {}
        """Of each served adapter, by its UID. Empty while no change is under way."""
        self.hold: Hold | None = None

    async def read_new_base(self, deployment: InferenceDeployment, old: OldBase | None) -> None:
        model = deployment.spec.model
        secret = model.secret_ref.name if model.secret_ref and old else None
        data = (await self._secrets.read({secret} if secret else set())).get(secret or "", {})
        if old is None:
            self._base = self._claim_found = None
        elif data is None:
            self._base = Cause(BASE_UNUSABLE, f"there is no Secret {secret}")
        else:
            base = NewBase(deployment.base_key, model.source, tuple(credentials_in(data).items()))
            self._base = await self._claim_problem(model.source) or base

    def assess(
        self,
        deployment: InferenceDeployment,
        old: OldBase | None,
        adapters: Sequence[Revisions],
        *,
        staged: Mapping[str, Sequence[CheckedRevision]],
        template: Json | None,
    ) -> None:
        """Sets `fitness` and `hold`. `staged` is by UID, and `template` is the live Deployment's."""
        base, self.fitness, self.hold, by_title = self._base, {}, None, {}
        for revisions in adapters if base else ():
            if revisions.served:
                uid = revisions.adapter.metadata.uid
                if isinstance(base, NewBase):
                    fitness = assess_fitness(
                        revisions, base, self._checker.outcomes(uid), staged.get(uid, ())
                    )
                else:
                    fitness = Fitness(on_new_base=revisions.served, failure=base)
                self.fitness[uid] = by_title[revisions.title] = fitness
        self._checker.set_desired({uid: one.checks for uid, one in self.fitness.items()})
        if old is None:
            return
        old_pods = [pod for pod in self._pod_set.servers if pod.base_key == old.key]
        begun = template is not None and base_key_of(template) == deployment.base_key
        if cause := hold_cause(deployment, by_title, old_pods, begun):
            # A pod can read the new base's config only from a claim that it mounts.
            claim = claim_of(base.source) if isinstance(base, NewBase) else None
            self.hold = Hold(with_claim(old.template, claim) if claim else old.template, cause)

    def dispatch(self, pods: list[ServerPod], tenancy_since: int, now: float) -> float:
        retry_at = now + _CLAIM_RETRY_SECONDS if isinstance(self._base, Cause) else math.inf
        return min(retry_at, self._checker.dispatch(pods, tenancy_since, now))

    @property
    def needs_pod(self) -> bool:
        return self._checker.has_first_attempts

    def close(self) -> None:
        self._checker.set_desired({})
        self._secrets.close()

    async def _claim_problem(self, source: str) -> Cause | None:
        try:
            claim = claim_of(source)
        except InvalidSourceError as error:
            return Cause(BASE_UNUSABLE, str(error))
        if claim and claim != self._claim_found:
            if await self._kube.get(kinds.CLAIM, self._namespace, claim) is None:
                return Cause(BASE_UNUSABLE, f"there is no PersistentVolumeClaim {claim}")
            self._claim_found = claim
        return None

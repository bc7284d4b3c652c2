"""One pass over one InferenceDeployment and its adapters."""

import secrets
import time
from collections.abc import Callable

from lorakeet_operator import kinds
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.fleet import Fleet
from lorakeet_operator.reconcile.links import Line
from lorakeet_operator.reconcile.owned import BlockedError, Owned
from lorakeet_operator.reconcile.publisher import Publisher
from lorakeet_operator.reconcile.rollout import Rollout
from lorakeet_operator.reconcile.roster import Roster
from lorakeet_operator.render.secrets import read_token, token_secret
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment

_POLL_SECONDS = 3
_AUTOSCALING_POLL_SECONDS = 1


class Instance:
    """All that is remembered of one InferenceDeployment. A new operator finds it again in the cluster."""

    def __init__(
        self, context: Context, key: Key, uid: str, roster: Roster, wake: Callable[[], None]
    ) -> None:
        self.uid = uid
        self._context = context
        self._key = key
        self._line = Line(context.pods, wake, _POLL_SECONDS)
        self._fleet = Fleet(self._line)
        self._owned = Owned(context.kube, context.cache, key, uid)
        self._publisher = Publisher(context, key, roster, self._fleet, self._owned)
        self._rollout = Rollout(context, key, self._fleet, self._owned)
        self._outage: Cause | None = None
        self._blocked: Cause | None = None

    @property
    def rested_at(self) -> float:
        return self._fleet.rested_at

    async def reconcile(self, deployment: InferenceDeployment, changed: bool) -> float:
        """Returns when the next pass is due. Without a change, the adapters' half is left out."""
        now, publisher = time.time(), self._publisher
        changed = changed or now >= publisher.due or self._blocked is not None
        self._line.poll_seconds = _AUTOSCALING_POLL_SECONDS if deployment.spec.autoscaling else _POLL_SECONDS
        stored = self._owned.secret(names.token_secret(self._key.name))
        self._line.token = read_token(stored) or self._line.token or secrets.token_urlsafe(32)
        self._fleet.observe(self._context.cache.group(kinds.POD, self._key))
        self._blocked = None
        try:
            if changed:
                await publisher.publish(deployment, now)
            await self._owned.apply(token_secret(deployment, self._line.token))
        except BlockedError as error:
            self._blocked = error.cause
        outage = await self._rollout.reconcile(
            deployment, publisher.pin(deployment), publisher.needs_pod, self._blocked
        )
        if (changed or outage != self._outage) and self._fleet.heard:
            await publisher.report(deployment, outage, self._blocked, now)
        self._outage = outage
        return min(publisher.due, now + self._line.poll_seconds)

    def close(self) -> None:
        self._publisher.close()
        self._fleet.observe([])
        metrics.forget(metrics.REPLICAS, self._key)

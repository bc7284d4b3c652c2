"""Makes the cluster's objects equal to the rendered ones.

An object is replaced whole. Server-side apply would keep whatever a hand edit added to it: a variable,
a port, a key in a selector.
"""

import time
from dataclasses import dataclass
from http import HTTPStatus

from lorakeet_operator import kinds
from lorakeet_operator.kinds import Kind
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.reconcile.cache import Key, ObjectCache, key_of, version_of
from lorakeet_operator.reconcile.kube import ApiError, KubeClient
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json

_RETRY_SECONDS = 5
_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_WRITE = {"fieldManager": "lorakeet-operator", "fieldValidation": "Strict"}
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class BlockedError(Exception):
    """An object cannot be written until somebody changes something."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.message)
        self.cause = cause


@dataclass(frozen=True)
class _Attempt:
    wanted: Json
    result: object = None
    """What the API server made of it, defaults and webhooks' changes included."""
    refusal: Cause | None = None
    time: float = 0


class OwnedObjects:
    """One deployment's objects. Nothing is sent while neither side has changed since the last write."""

    def __init__(self, kube: KubeClient, cache: ObjectCache, deployment: Key, uid: str) -> None:
        self._kube = kube
        self._cache = cache
        self._deployment = deployment
        self._uid = uid
        self._attempts: dict[tuple[Kind, Key], _Attempt] = {}

    async def apply(self, wanted: Json) -> None:
        kind, key = kinds.BY_NAME[wanted["kind"]], key_of(wanted)
        live = self._cache.get(kind, key)
        last = self._attempts.get((kind, key))
        if last and last.wanted == wanted:
            if last.refusal and time.monotonic() < last.time + _RETRY_SECONDS:
                raise BlockedError(last.refusal)
            if live and last.result == _content(live, wanted):
                return
        try:
            written = await self._write(kind, wanted, live)
        except BlockedError as error:
            self._attempts[kind, key] = _Attempt(wanted, refusal=error.cause, time=time.monotonic())
            raise
        self._attempts[kind, key] = _Attempt(wanted, _content(written, wanted))
        self._cache.put(kind, written)

    def live(self, kind: Kind) -> list[Json]:
        """A user's own objects may carry our label too, so the owner decides."""
        return [body for body in self._cache.group(kind, self._deployment) if _controller(body) == self._uid]

    def secret(self, name: str) -> Json | None:
        """Not one that a deleted resource of the same name has left to the garbage collector."""
        body = self._cache.get(kinds.SECRET, Key(self._deployment.namespace, name))
        return body if body and _controller(body) in (None, self._uid) else None

    async def prune(self, wanted: list[Json]) -> None:
        """Deletes what the spec no longer asks for."""
        keep = {(body["kind"], key_of(body)) for body in wanted}
        for kind in kinds.WORKLOAD:
            for live in self.live(kind):
                if (kind.name, key_of(live)) not in keep:
                    await self._kube.delete(kind, live)
                    self._cache.remove(kind, key_of(live), version_of(live))

    async def _write(self, kind: Kind, wanted: Json, live: Json | None) -> Json:
        key = key_of(wanted)
        # The cache lacks an object that was never ours, or whose labels were taken off.
        live = live or await self._kube.get(kind, *key)
        if live and not _is_ours(live, wanted):
            message = f"{kind.name} {key.name} exists and is not this resource's. Rename one of them."
            raise BlockedError(Cause("NameTaken", message))
        try:
            if live is None:
                return await self._kube.call("POST", kind.path(key.namespace), wanted, _WRITE)
            return await self._kube.call("PUT", kind.path(*key), _replacement(wanted, live), _WRITE)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and live:
                self._cache.remove(kind, key, version_of(live))
                return await self._write(kind, wanted, None)
            if error.status == HTTPStatus.CONFLICT and (newer := await self._kube.get(kind, *key)):
                self._cache.put(kind, newer)
            elif error.status == HTTPStatus.NOT_FOUND and kind is kinds.INFERENCE_POOL:
                message = f"The cluster has no InferencePool in {kind.api_version}. Install its CRD."
                raise BlockedError(Cause("InferencePoolMissing", message)) from error
            elif error.status in _REFUSALS:
                # A webhook may quote what it refuses, and a Secret's content must stay out of a status.
                why = f"HTTP {error.status}. Check quotas and policies." if kind is kinds.SECRET else error
                raise BlockedError(
                    Cause("Refused", f"Kubernetes refuses {kind.name} {key.name}: {why}")
                ) from None
            raise


def _controller(body: Json) -> str | None:
    owners = body["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def _is_ours(live: Json, wanted: Json) -> bool:
    """Ours by its owner, or left with our labels by `kubectl delete --cascade=orphan` or a hand edit."""
    if owner := _controller(live):
        return owner == _controller(wanted)
    theirs, ours = live["metadata"].get("labels", {}), wanted["metadata"]["labels"]
    return all(
        theirs.get(key) == ours[key] for key in (names.DEPLOYMENT_LABEL, "app.kubernetes.io/managed-by")
    )


def _content(live: Json, wanted: Json) -> object:
    labels = live["metadata"].get("labels", {})
    return (
        live.get("spec"),
        live.get("data"),
        _controller(live),
        [labels.get(key) for key in wanted["metadata"]["labels"]],
    )


def _replacement(wanted: Json, live: Json) -> Json:
    """Others' labels, annotations and finalizers stay, and so does a `kubectl rollout restart`."""
    labels = live["metadata"].get("labels", {}) | wanted["metadata"]["labels"]
    body = wanted | {"metadata": live["metadata"] | wanted["metadata"] | {"labels": labels}}
    annotations = live.get("spec", {}).get("template", {}).get("metadata", {}).get("annotations", {})
    if _RESTARTED_AT in annotations:
        template = wanted["spec"]["template"]
        kept = {_RESTARTED_AT: annotations[_RESTARTED_AT]} | template["metadata"].get("annotations", {})
        template = template | {"metadata": template["metadata"] | {"annotations": kept}}
        body["spec"] = wanted["spec"] | {"template": template}
    return body

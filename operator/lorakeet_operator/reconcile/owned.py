"""Creates, updates and prunes the objects that an InferenceDeployment owns.

An update is a PUT of the whole object. Server-side apply would keep whatever a manual edit added, such as a
variable, a port or a selector key.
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
class _LastWrite:
    desired: Json
    result: object = None
    """The content that the API server stored, including defaults and changes by webhooks."""
    refusal: Cause | None = None
    time: float = 0


class OwnedObjects:
    """One deployment's objects. A write is skipped if neither the desired nor the live object has changed."""

    def __init__(self, kube: KubeClient, cache: ObjectCache, deployment: Key, uid: str) -> None:
        self._kube = kube
        self._cache = cache
        self._deployment = deployment
        self._uid = uid
        self._last_writes: dict[tuple[Kind, Key], _LastWrite] = {}

    async def apply(self, desired: Json) -> None:
        kind, key = kinds.BY_NAME[desired["kind"]], key_of(desired)
        live = self._cache.get(kind, key)
        last = self._last_writes.get((kind, key))
        if last and last.desired == desired:
            if last.refusal and time.monotonic() < last.time + _RETRY_SECONDS:
                raise BlockedError(last.refusal)
            if live and last.result == _content(live, desired):
                return
        try:
            written = await self._write(kind, desired, live)
        except BlockedError as error:
            self._last_writes[kind, key] = _LastWrite(desired, refusal=error.cause, time=time.monotonic())
            raise
        self._last_writes[kind, key] = _LastWrite(desired, _content(written, desired))
        self._cache.put(kind, written)

    def live(self, kind: Kind) -> list[Json]:
        """The cached objects that this resource owns. The label is not enough: users' objects may carry it
        too.
        """
        return [
            body for body in self._cache.group(kind, self._deployment) if _controller_uid(body) == self._uid
        ]

    def server_template(self) -> Json | None:
        found = (body for body in self.live(kinds.DEPLOYMENT) if key_of(body) == self._deployment)
        return next((body["spec"]["template"] for body in found), None)

    def service(self, name: str) -> Json | None:
        return next((body for body in self.live(kinds.SERVICE) if key_of(body).name == name), None)

    def secret(self, name: str) -> Json | None:
        """The Secret, unless it was left to the garbage collector by a deleted resource of this name."""
        body = self._cache.get(kinds.SECRET, Key(self._deployment.namespace, name))
        return body if body and _controller_uid(body) in (None, self._uid) else None

    async def prune(self, desired: list[Json]) -> None:
        """Deletes what the spec no longer asks for."""
        keep = {(body["kind"], key_of(body)) for body in desired}
        for kind in kinds.WORKLOAD:
            for live in self.live(kind):
                if (kind.name, key_of(live)) not in keep:
                    await self._kube.delete(kind, live)
                    self._cache.remove(kind, key_of(live), version_of(live))

    async def _write(self, kind: Kind, desired: Json, live: Json | None) -> Json:
        key = key_of(desired)
        # The cache lacks an object that was never ours, or whose labels were taken off.
        live = live or await self._kube.get(kind, *key)
        if live and not _is_ours(live, desired):
            message = f"{kind.name} {key.name} exists and is not this resource's. Rename one of them."
            raise BlockedError(Cause("NameTaken", message))
        try:
            if live is None:
                return await self._kube.call("POST", kind.path(key.namespace), desired, _WRITE)
            return await self._kube.call("PUT", kind.path(*key), _replacement(desired, live), _WRITE)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and live:
                self._cache.remove(kind, key, version_of(live))
                return await self._write(kind, desired, None)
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


def _controller_uid(body: Json) -> str | None:
    owners = body["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def _is_ours(live: Json, desired: Json) -> bool:
    """Whether we own the object or may adopt it: it has no owner but has our labels, as after `kubectl delete
    --cascade=orphan`.
    """
    if owner := _controller_uid(live):
        return owner == _controller_uid(desired)
    theirs, ours = live["metadata"].get("labels", {}), desired["metadata"]["labels"]
    return all(
        theirs.get(key) == ours[key] for key in (names.DEPLOYMENT_LABEL, "app.kubernetes.io/managed-by")
    )


def _content(live: Json, desired: Json) -> object:
    labels = live["metadata"].get("labels", {})
    return (
        live.get("spec"),
        live.get("data"),
        _controller_uid(live),
        [labels.get(key) for key in desired["metadata"]["labels"]],
    )


def _replacement(desired: Json, live: Json) -> Json:
    """The body of a PUT. It keeps others' labels, annotations and finalizers, and a rollout restart."""
    labels = live["metadata"].get("labels", {}) | desired["metadata"]["labels"]
    body = desired | {"metadata": live["metadata"] | desired["metadata"] | {"labels": labels}}
    annotations = live.get("spec", {}).get("template", {}).get("metadata", {}).get("annotations", {})
    if _RESTARTED_AT in annotations:
        template = desired["spec"]["template"]
        kept = {_RESTARTED_AT: annotations[_RESTARTED_AT]} | template["metadata"].get("annotations", {})
        template = template | {"metadata": template["metadata"] | {"annotations": kept}}
        body["spec"] = desired["spec"] | {"template": template}
    return body

"""The informer cache: the operator's copy of the cluster's objects, indexed by InferenceDeployment.

Watch events, lists and the responses to our own writes arrive in any order, so they are ordered by
resourceVersion. Each change enqueues the deployment that the object belongs to.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from lorakeet_operator import kinds
from lorakeet_operator.kinds import Kind
from lorakeet_operator.reconcile.kube import strip_managed_fields
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json


class Key(NamedTuple):
    namespace: str
    name: str


def key_of(body: Json) -> Key:
    return Key(body["metadata"]["namespace"], body["metadata"]["name"])


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def deployment_of(kind: Kind, body: Json) -> Key:
    """Maps an object to the deployment to reconcile.

    The name is empty for a user's Secret, which any adapter in its namespace may use.
    """
    namespace, name = key_of(body)
    labels = body["metadata"].get("labels", {})
    if kind is kinds.ADAPTER:
        reference = body["spec"]["deploymentRef"]
        namespace, name = reference.get("namespace", namespace), reference["name"]
    elif kind is kinds.SECRET and labels.get(names.SECRET_LABEL) != "internal":
        name = ""
    elif kind is not kinds.INFERENCE_DEPLOYMENT:
        name = labels.get(names.DEPLOYMENT_LABEL, "")
    return Key(namespace, name)


class ObjectCache:
    def __init__(self, enqueue: Callable[[Key], None]) -> None:
        self._enqueue = enqueue
        self._objects: dict[Kind, dict[Key, Json]] = defaultdict(dict)
        self._groups: dict[tuple[Kind, Key], dict[Key, Json]] = {}
        self._tombstones: dict[Kind, dict[Key, int]] = defaultdict(dict)
        self._list_versions: dict[tuple[Kind, str | None], int] = {}

    def get(self, kind: Kind, key: Key) -> Json | None:
        return self._objects[kind].get(key)

    def group(self, kind: Kind, deployment: Key) -> list[Json]:
        return list(self._groups.get((kind, deployment), {}).values())

    def put(self, kind: Kind, body: Json) -> None:
        key = key_of(body)
        # An object no newer than the last list was either in that list or deleted before it.
        listed = max(self._list_versions.get((kind, scope), 0) for scope in (None, key.namespace))
        if version_of(body) > listed:
            self._store(kind, strip_managed_fields(body))

    def remove(self, kind: Kind, key: Key, version: int) -> None:
        if (old := self.get(kind, key)) and version_of(old) > version:
            return
        self._tombstones[kind][key] = max(version, self._tombstones[kind].get(key, 0))
        self._drop(kind, key)

    def replace(self, kind: Kind, namespace: str | None, bodies: list[Json], version: int) -> None:
        """Replaces the cached objects with a list, which reveals deletions that a broken watch missed."""
        present = {key_of(body) for body in bodies}
        for key in [key for key in self._objects[kind] if namespace in (None, key.namespace)]:
            if key not in present:
                self.remove(kind, key, version)
        for body in bodies:
            self._store(kind, body)
        self._list_versions[kind, namespace] = version
        self._tombstones[kind] = {
            key: when
            for key, when in self._tombstones[kind].items()
            if when > version or namespace not in (None, key.namespace)
        }

    def _store(self, kind: Kind, body: Json) -> None:
        key = key_of(body)
        old = self.get(kind, key)
        if version_of(body) <= (version_of(old) if old else self._tombstones[kind].get(key, 0)):
            return
        deployment = deployment_of(kind, body)
        if old and deployment_of(kind, old) != deployment:
            self._drop(kind, key)
        self._objects[kind][key] = body
        self._groups.setdefault((kind, deployment), {})[key] = body
        self._enqueue(deployment)

    def _drop(self, kind: Kind, key: Key) -> None:
        if old := self._objects[kind].pop(key, None):
            deployment = deployment_of(kind, old)
            del self._groups[kind, deployment][key]
            if not self._groups[kind, deployment]:
                del self._groups[kind, deployment]
            self._enqueue(deployment)

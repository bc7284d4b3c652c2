"""The operator's copy of the cluster, grouped by the InferenceDeployment that each object concerns.

Watch events, lists and the answers to our own writes arrive in no set order. Resource versions order them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from lorakeet_operator import kinds
from lorakeet_operator.kinds import Kind
from lorakeet_operator.reconcile.kube import trimmed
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
    """The name is empty for a user's Secret, which may concern any deployment of its namespace."""
    namespace, name = key_of(body)
    labels = body["metadata"].get("labels", {})
    if kind is kinds.ADAPTER:
        name = body["spec"]["deploymentRef"]["name"]
    elif kind is kinds.SECRET and labels.get(names.SECRET_LABEL) != "internal":
        name = ""
    elif kind is not kinds.INFERENCE_DEPLOYMENT:
        name = labels.get(names.DEPLOYMENT_LABEL, "")
    return Key(namespace, name)


class ObjectCache:
    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._objects: dict[Kind, dict[Key, Json]] = defaultdict(dict)
        self._groups: dict[tuple[Kind, Key], dict[str, Json]] = {}
        self._deleted: dict[Kind, dict[Key, int]] = defaultdict(dict)
        self._listed: dict[tuple[Kind, str | None], int] = {}

    def get(self, kind: Kind, key: Key) -> Json | None:
        return self._objects[kind].get(key)

    def group(self, kind: Kind, deployment: Key) -> list[Json]:
        return list(self._groups.get((kind, deployment), {}).values())

    def put(self, kind: Kind, body: Json) -> None:
        key = key_of(body)
        # What is no newer than the last list was in that list, or has been deleted.
        listed = max(self._listed.get((kind, scope), 0) for scope in (None, key.namespace))
        if version_of(body) > listed:
            self._store(kind, trimmed(body))

    def remove(self, kind: Kind, key: Key, version: int) -> None:
        if (old := self.get(kind, key)) and version_of(old) > version:
            return
        self._deleted[kind][key] = max(version, self._deleted[kind].get(key, 0))
        self._drop(kind, key)

    def replace(self, kind: Kind, namespace: str | None, bodies: list[Json], version: int) -> None:
        """Takes a whole list, and so learns of deletions that a broken watch never reported."""
        present = {key_of(body) for body in bodies}
        for key in [key for key in self._objects[kind] if namespace in (None, key.namespace)]:
            if key not in present:
                self.remove(kind, key, version)
        for body in bodies:
            self._store(kind, body)
        self._listed[kind, namespace] = version
        self._deleted[kind] = {
            key: when
            for key, when in self._deleted[kind].items()
            if when > version or namespace not in (None, key.namespace)
        }

    def _store(self, kind: Kind, body: Json) -> None:
        key = key_of(body)
        old = self.get(kind, key)
        if version_of(body) <= (version_of(old) if old else self._deleted[kind].get(key, 0)):
            return
        deployment = deployment_of(kind, body)
        if old and deployment_of(kind, old) != deployment:
            self._drop(kind, key)
        self._objects[kind][key] = body
        self._groups.setdefault((kind, deployment), {})[key.name] = body
        self._changed(deployment)

    def _drop(self, kind: Kind, key: Key) -> None:
        if old := self._objects[kind].pop(key, None):
            deployment = deployment_of(kind, old)
            del self._groups[kind, deployment][key.name]
            if not self._groups[kind, deployment]:
                del self._groups[kind, deployment]
            self._changed(deployment)

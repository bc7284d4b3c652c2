"""Which namespaces the operator watches, and whether the cache has their objects yet."""

from collections.abc import Sequence


class Scopes:
    """A scope is one namespace of `watchNamespaces`, or None for the whole cluster."""

    def __init__(self, namespaces: Sequence[str]) -> None:
        self.all: set[str | None] = set(namespaces) or {None}
        self.synced: set[str | None] = set()
        self.forbidden: set[str | None] = set()
        """Those whose last list was refused, as happens once a namespace is deleted with its Role."""

    def of(self, namespace: str) -> str | None:
        return None if None in self.all else namespace

    def is_syncing(self, namespace: str) -> bool:
        """It is watched, and its first list has not succeeded yet."""
        scope = self.of(namespace)
        return scope in self.all and scope not in self.synced

    def why_unread(self, namespace: str) -> str | None:
        """Why its objects will not come, however long one waits."""
        if (scope := self.of(namespace)) not in self.all:
            return "the operator does not watch that namespace. Add it to the chart's watchNamespaces."
        if scope in self.forbidden:
            return "the operator may not list that namespace. Upgrade the chart, which makes its Role there."
        return None

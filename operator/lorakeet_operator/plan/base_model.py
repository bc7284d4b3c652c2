"""Pinning the base model, so that every pod serves the same weights."""

from collections.abc import Collection

from lorakeet.common.catalog import Pin
from lorakeet_operator.plan.pods import ServerPod


def pin_models(keys: Collection[str], pins: dict[str, Pin], servers: list[ServerPod]) -> dict[str, Pin]:
    """Returns the base model pins to store, by base key.

    A pin is kept while it is among `keys` or any pod uses it. A key with no pin yet takes the revision that
    its oldest pod reports.
    """
    needed = {*keys, *(server.base_key for server in servers)}
    # A terminating pod may belong to a deleted resource that had the same name.
    live = (server for server in servers if not server.terminating)
    youngest_first = sorted(live, key=lambda server: (server.created, server.name), reverse=True)
    reported = {one.base_key: one.report.model for one in youngest_first if one.report and one.base_key}
    return {name: pin for name, pin in (reported | pins).items() if name in needed}


def mispinned_pods(pins: dict[str, Pin], servers: list[ServerPod]) -> list[ServerPod]:
    """Pods that loaded another revision than the pinned one. They started before the pin was written."""
    return [
        server
        for server in servers
        if not server.terminating
        and server.report
        and server.base_key in pins
        and server.report.model.revision != pins[server.base_key].revision
    ]

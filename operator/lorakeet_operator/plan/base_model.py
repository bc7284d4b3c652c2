"""Pinning the base model, so that every pod serves the same weights."""

from lorakeet.common.catalog import Pin
from lorakeet_operator.plan.pods import Server


def pin_models(key: str, pins: dict[str, Pin], servers: list[Server]) -> dict[str, Pin]:
    """Keeps the pins that the spec's `key` or some pod still needs. A new one is its oldest pod's."""
    needed = {key, *(server.base_key for server in servers)}
    # An ending pod may be of a deleted resource that had the same name.
    staying = (server for server in servers if not server.terminating)
    youngest_first = sorted(staying, key=lambda server: (server.created, server.name), reverse=True)
    reported = {one.base_key: one.report.model for one in youngest_first if one.report and one.base_key}
    return {name: pin for name, pin in (reported | pins).items() if name in needed}


def mispinned_pods(pins: dict[str, Pin], servers: list[Server]) -> list[Server]:
    """Pods that started before the pin was written, and found the source changed."""
    return [
        server
        for server in servers
        if not server.terminating
        and server.report
        and server.base_key in pins
        and server.report.model.revision != pins[server.base_key].revision
    ]

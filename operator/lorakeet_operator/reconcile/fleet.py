"""One deployment's pods: a link to each, and what they last said."""

import time
from collections import defaultdict
from typing import TypeVar

from lorakeet.common.catalog import Catalog
from lorakeet.common.routing import Demand
from lorakeet_operator.plan.pods import Pod, Server
from lorakeet_operator.reconcile.links import GatewayLink, Line, Link, ServerLink
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json

SomeLink = TypeVar("SomeLink", bound=Link)

_SECONDS_PER_ENTRY = 10e-6
"""About what a pod spends on each entry of a catalog."""
_LONGEST_REST_SECONDS = 1


class Fleet:
    def __init__(self, line: Line) -> None:
        self.line = line
        self.servers: list[Server] = []
        self.gateways: list[Pod] = []
        self.rested_at: float = 0
        """No pass should come sooner: every pod reads every catalog whole, so changes must gather."""
        self._server_links: dict[str, ServerLink] = {}
        self._gateway_links: dict[str, GatewayLink] = {}

    @property
    def heard(self) -> bool:
        """Every ready pod has been called once. Until then a new operator knows too little to report."""
        return all(server.report or server.error for server in self.servers if server.ready)

    @property
    def demands(self) -> list[Demand | None]:
        """None for a ready gateway that does not answer. One that is draining counts while it does."""
        answers = [(link.pod, None if link.error else link.demand) for link in self._gateway_links.values()]
        return [demand for pod, demand in answers if demand or pod.ready]

    def observe(self, bodies: list[Json]) -> None:
        pods: dict[str | None, list[Pod]] = defaultdict(list)
        for pod in sorted(map(Pod, bodies), key=lambda pod: pod.name):
            pods[pod.body["metadata"]["labels"].get(names.COMPONENT_LABEL)].append(pod)
        self._connect(self._server_links, ServerLink, pods["server"], names.PORT)
        self._connect(self._gateway_links, GatewayLink, pods["gateway"], names.PRIVATE_PORT)
        self.gateways = pods["gateway"]
        self.servers = [
            Server(pod.body, link.report, link.reported_at, link.error)
            if (link := self._server_links.get(pod.incarnation))
            else Server(pod.body)
            for pod in pods["server"]
        ]
        urls = [url for server in self.servers if not server.ending and (url := server.url())]
        if urls != self.line.server_urls:
            self.line.server_urls = urls
            for gateway in self._gateway_links.values():
                gateway.poke()

    def publish(self, catalog: Catalog) -> None:
        if catalog.number == self.line.catalog_number:
            return
        warm: dict[str, set[str]] = defaultdict(set)
        for entry in catalog.adapters:
            for pod in entry.warm_on:
                warm[pod].update(entry.revisions)
        self.line.warm = warm
        self.line.catalog_number = catalog.number
        self.line.catalog = catalog.model_dump_json(exclude_defaults=True).encode()
        work = _SECONDS_PER_ENTRY * len(catalog.adapters) * len(self._server_links)
        self.rested_at = time.time() + min(work, _LONGEST_REST_SECONDS)
        for link in self._server_links.values():
            link.poke()

    def poke(self, server: Server) -> None:
        if link := self._server_links.get(server.incarnation):
            link.poke()

    def _connect(self, links: dict[str, SomeLink], kind: type[SomeLink], pods: list[Pod], port: int) -> None:
        reachable = {pod.incarnation: (pod, url) for pod in pods if (url := pod.url(port))}
        for gone in links.keys() - reachable.keys():
            links.pop(gone).close()
        for incarnation, (pod, url) in reachable.items():
            if (link := links.get(incarnation)) is None:
                links[incarnation] = kind(self.line, pod, url)
            else:
                if pod.ready != link.pod.ready:
                    link.poke()
                link.pod = pod

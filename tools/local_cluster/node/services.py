"""Forwards connections from each Service's cluster IP to one of its ready pods."""

import asyncio
import contextlib
import functools
import logging
import random

from tools.local_cluster.node import Json
from tools.local_cluster.node.actions import port_number
from tools.local_cluster.node.api import Informer

log = logging.getLogger(__name__)


def backends(service: Json, port: int, pods: list[Json]) -> list[tuple[str, int]]:
    """As kube-proxy chooses: ready pods, and terminating ones only when there is no other."""
    target = next(each["targetPort"] for each in service["spec"]["ports"] if each["port"] == port)
    staying: list[tuple[str, int]] = []
    leaving: list[tuple[str, int]] = []
    for pod in pods:
        selected = service["spec"]["selector"].items() <= pod["metadata"].get("labels", {}).items()
        ready = any(
            c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", [])
        )
        if selected and ready and (number := port_number(target, pod["spec"]["containers"])):
            (leaving if "deletionTimestamp" in pod["metadata"] else staying).append(
                (pod["status"]["podIP"], number)
            )
    return staying or leaving


class Forwarder:
    def __init__(self, services: Informer, pods: Informer) -> None:
        self._services = services
        self._pods = pods
        self._wanted: dict[tuple[str, int], Json] = {}
        self._listeners: dict[tuple[str, int], asyncio.Server] = {}

    async def sync(self) -> None:
        self._wanted = {
            (service["spec"]["clusterIP"], port["port"]): service
            for service in self._services.items.values()
            if service["spec"].get("selector") and service["spec"].get("clusterIP", "None") != "None"
            for port in service["spec"]["ports"]
        }
        for address in self._listeners.keys() - self._wanted.keys():
            self._listeners.pop(address).close()
        for address in self._wanted.keys() - self._listeners.keys():
            try:
                self._listeners[address] = await asyncio.start_server(
                    functools.partial(self._forward, address), *address, backlog=1024
                )
            except OSError as error:
                log.warning("cannot forward a Service: %s", error)

    async def _forward(
        self, address: tuple[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            service = self._wanted[address]
            if choices := backends(service, address[1], self._pods.within(service["metadata"]["namespace"])):
                pod_reader, pod_writer = await asyncio.open_connection(*random.choice(choices))
                with contextlib.closing(pod_writer):
                    await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.write_eof()

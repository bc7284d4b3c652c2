"""The clients and caches that all reconcilers share."""

from dataclasses import dataclass

import aiohttp

from lorakeet_operator.reconcile.cache import ObjectCache
from lorakeet_operator.reconcile.kube import KubeClient
from lorakeet_operator.reconcile.scopes import Scopes
from lorakeet_operator.reconcile.status_writer import StatusWriter
from lorakeet_operator.settings import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    kube: KubeClient
    cache: ObjectCache
    scopes: Scopes
    statuses: StatusWriter
    pods: aiohttp.ClientSession

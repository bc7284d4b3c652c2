"""What every deployment's loop works with."""

from dataclasses import dataclass

import aiohttp

from lorakeet_operator.reconcile.cache import Cache
from lorakeet_operator.reconcile.kube import Kube
from lorakeet_operator.reconcile.statuses import Statuses
from lorakeet_operator.settings import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    kube: Kube
    cache: Cache
    statuses: Statuses
    pods: aiohttp.ClientSession

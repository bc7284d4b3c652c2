"""Joins the source of a server's tenants, a file or the catalog, to all that depends on them."""

from lorakeet.api.service import Service
from lorakeet.api.tenants.file import TenantsFile
from lorakeet.common.catalog import Catalog


def connect_tenants(service: Service, file: TenantsFile | None) -> None:
    callers = service.callers
    for listener in (service.quotas.apply, service.metrics.tenants.apply):
        callers.listeners.append(listener)
        listener(callers.tenancy)
    if file:
        service.metrics.tenants.is_file_valid = lambda: file.valid

    def on_catalog(catalog: Catalog) -> None:
        service.quotas.peers.set_urls(catalog.peers)
        if not file:  # otherwise a catalog without tenants would open the server
            callers.apply(catalog.tenancy)

    service.registry.listeners.append(on_catalog)

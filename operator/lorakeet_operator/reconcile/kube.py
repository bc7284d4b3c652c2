"""Calls to the API server, in plain JSON: the client's typed models cost more than the calls do."""

import json
import socket
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Self

import aiohttp
from kubernetes.aio import client, config

from lorakeet_operator.kinds import Kind
from lorakeet_operator.reconcile.leadership import Leadership, LeaseLeadership
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

_TIMEOUT_SECONDS = 30
_PAGE = 500
_WATCH_SECONDS = 60
"""A watch whose connection died in silence is replaced after this long."""
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    """The API server refused a call, or gave no answer, in which case `status` is 0."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KubeClient:
    def __init__(self, api: client.ApiClient, leadership: Leadership) -> None:
        self._api = api
        self.leadership = leadership

    @classmethod
    async def connect(cls, settings: Settings) -> Self:
        """With the pod's service account, or outside a pod with the kubeconfig, as kopf does."""
        # No limit: each deployment with tenants holds a connection for its watch.
        configuration = client.Configuration(connection_pool_maxsize=0)
        try:
            config.load_incluster_config(client_configuration=configuration)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=configuration)
        api, identity = client.ApiClient(configuration), settings.pod_name or socket.gethostname()
        if not settings.lease:
            return cls(api, Leadership())
        return cls(api, LeaseLeadership(api, settings.operator_namespace, settings.lease, identity))

    async def close(self) -> None:
        await self._api.close()

    async def call(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        """Sends one request. A `body` that is a list is sent as a JSON patch."""
        content_type = "application/json-patch+json" if isinstance(body, list) else "application/json"
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        if method != "GET":
            await self.leadership.held()
        try:
            response = await self._api.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"the API server gave no answer: {error!r}") from error
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        answer: Json = json.loads(data) if is_json else {}
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, answer.get("message", response.reason))
        return answer

    async def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        try:
            return await self.call("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def list(self, kind: Kind, namespace: str | None, fields: str = "") -> tuple[list[Json], int]:
        """Returns the objects that match the kind's label selector, and the list's resourceVersion."""
        query = {"labelSelector": kind.selector, "fieldSelector": fields, "limit": str(_PAGE), "continue": ""}
        items = []
        while True:
            page = await self.call("GET", kind.path(namespace), query=query)
            items += [strip_managed_fields(item) for item in page["items"]]
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return items, int(page["metadata"]["resourceVersion"])

    async def watch_names(self, kind: Kind, namespace: str) -> AsyncIterator[str | None]:
        """Yields the name of each object that changes, whatever its labels, until the watch must start anew.

        It yields None first, once nothing more can be missed: any object may have changed before that.
        """
        path = kind.path(namespace)
        version = (await self.call("GET", path, query={"limit": "1"}))["metadata"]["resourceVersion"]
        yield None
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        while True:
            request = await self._api.param_serialize(
                "GET",
                path,
                query_params=[*query.items(), ("resourceVersion", version)],
                header_params={"Accept": _METADATA},
                auth_settings=["BearerToken"],
            )
            try:
                answer = await self._api.call_api(*request, _request_timeout=_WATCH_SECONDS + 10)
                async with answer.response as response:
                    if response.status != HTTPStatus.OK:
                        raise ApiError(response.status, response.reason)
                    rest = b""
                    # Not `readline`, whose limit is below what an object's annotations may take.
                    async for chunk in response.content.iter_any():
                        *lines, rest = (rest + chunk).split(b"\n")
                        for event in map(json.loads, lines):
                            if event["type"] == "ERROR":
                                return
                            version = event["object"]["metadata"]["resourceVersion"]
                            if event["type"] != "BOOKMARK":
                                yield event["object"]["metadata"]["name"]
            except (aiohttp.ClientError, TimeoutError) as error:
                raise ApiError(0, f"the API server gave no answer: {error!r}") from error

    async def delete(self, kind: Kind, body: Json) -> None:
        """Deletes with a UID precondition, so that a newer object of the same name is left alone."""
        metadata = body["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}}
        try:
            await self.call("DELETE", kind.path(metadata["namespace"], metadata["name"]), options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise


def strip_managed_fields(body: Json) -> Json:
    """Drops `metadata.managedFields`, which is most of an object's size."""
    return body | {
        "metadata": {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    }

"""Typed views of a Pod object, with the fields that the operator's decisions use."""

from dataclasses import dataclass
from functools import cached_property

from yarl import URL

from lorakeet.common.catalog import Report
from lorakeet_operator.plan.conditions import parse_timestamp
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json


@dataclass(frozen=True)
class Pod:
    body: Json

    @cached_property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def created(self) -> float:
        return parse_timestamp(self.body["metadata"]["creationTimestamp"])

    @property
    def status(self) -> Json:
        return dict(self.body.get("status", {}))

    @property
    def finished(self) -> bool:
        """The pod has exited. An evicted pod's object remains, and its IP may have been reused."""
        return self.status.get("phase") in ("Failed", "Succeeded")

    @cached_property
    def terminating(self) -> bool:
        return "deletionTimestamp" in self.body["metadata"] or self.finished

    @cached_property
    def ready(self) -> bool:
        return not self.terminating and self.condition("Ready").get("status") == "True"

    @property
    def containers(self) -> list[Json]:
        """The status of each container."""
        return [*self.status.get("initContainerStatuses", []), *self.status.get("containerStatuses", [])]

    @property
    def has_started(self) -> bool:
        """Every container has passed its startup probe."""
        statuses = self.status.get("containerStatuses", [])
        return bool(statuses) and all(one.get("started") for one in statuses)

    @cached_property
    def instance_id(self) -> str:
        """Changes on a container restart or a new IP, which makes the pod's earlier reports stale."""
        restarts = sum(container.get("restartCount", 0) for container in self.containers)
        return f"{self.body['metadata']['uid']}/{restarts}/{self.status.get('podIP')}"

    def condition(self, name: str) -> Json:
        return next((one for one in self.status.get("conditions", []) if one["type"] == name), {})

    @property
    def readiness_changed(self) -> float:
        since = self.condition("Ready").get("lastTransitionTime")
        return parse_timestamp(since) if since else self.created

    def unready_for(self, now: float) -> float:
        return 0 if self.ready else now - self.readiness_changed

    def url(self, port: int = names.PORT) -> str | None:
        address = None if self.finished else self.status.get("podIP")
        return str(URL.build(scheme="http", host=address, port=port)) if address else None


@dataclass(frozen=True)
class ServerPod(Pod):
    report: Report | None = None
    """The pod's latest answer to `GET /admin/report`. It may be stale if `error` is set."""
    reported_at: float = 0
    """When the report arrived. If there is none yet, when polling began."""
    error: str | None = None
    """Why the last call to it failed."""

    @property
    def reachable(self) -> bool:
        return self.report is not None and self.error is None

    @property
    def catalog_number(self) -> int:
        return (self.report and self.report.catalog_number) or 0

    def holds(self, revision: str) -> bool:
        return self.report is not None and revision in self.report.held

    def knows(self, feature: str) -> bool:
        """Whether the pod's release has one of `Report.features`."""
        return self.report is not None and feature in self.report.features

    @cached_property
    def base_key(self) -> str:
        """Which base model the pod was started with: `InferenceDeployment.base_key` at that time."""
        return str(self.body["metadata"].get("annotations", {}).get(names.BASE_ANNOTATION, ""))

    @cached_property
    def claims(self) -> set[str]:
        volumes = self.body["spec"].get("volumes", [])
        return {
            one["persistentVolumeClaim"]["claimName"] for one in volumes if "persistentVolumeClaim" in one
        }


def revisions_in_memory(report: Report) -> set[str]:
    return {revision for revision, tier in report.held.items() if tier != "disk"}

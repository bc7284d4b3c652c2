"""How the operator is configured: each field by the variable `LORAKEET_` and its name in capitals."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator

_CommaSeparated = Annotated[list[str], BeforeValidator(lambda text: text.replace(",", " ").split())]


class Settings(BaseModel, frozen=True):
    server_image_cuda: str
    server_image_cpu: str
    operator_image: str
    """Gateways run it too."""
    operator_namespace: str
    """Where the operator's own pod is, so that NetworkPolicies can let it in."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    image_pull_secrets: _CommaSeparated = []
    namespaces: _CommaSeparated = []
    """Empty: all of them."""
    host: str = "127.0.0.1"
    """The address of the probes and `/metrics`."""
    pod_ip: str = ""
    """Its own, which tells whether the cluster's pods have IPv6 addresses."""
    pod_name: str = ""
    lease: str = ""
    """The Lease in `operator_namespace` by which replicas elect a leader. Empty: this one always leads."""
    log_format: Literal["text", "json"] = "text"
    """Passed on to the pods that the operator makes."""

    @property
    def any_address(self) -> str:
        """What a pod listens on, so that probes of its first IP reach it."""
        return "::" if ":" in self.pod_ip else "0.0.0.0"

    @staticmethod
    def variable(field: str) -> str:
        return f"LORAKEET_{field.upper()}"

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        values = {field: environment.get(cls.variable(field)) for field in cls.model_fields}
        return cls.model_validate({field: value for field, value in values.items() if value})

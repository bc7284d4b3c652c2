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
    """The address of `/healthz` and `/metrics`."""
    log_format: Literal["text", "json"] = "text"
    """Passed on to the pods that the operator makes."""

    @staticmethod
    def variable(field: str) -> str:
        return f"LORAKEET_{field.upper()}"

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        values = {field: environment.get(cls.variable(field)) for field in cls.model_fields}
        return cls.model_validate({field: value for field, value in values.items() if value})

"""What the flags say about text, for the base model and every adapter. Importing this loads nothing."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    template: str | None = None
    """The text of --chat-template."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """--default-chat-template-kwargs."""
    tool_parser: str = "auto"
    reasoning_parser: str | None = None
    """None if the flag is not given, which differs from "auto" for the families of release 0.1."""
    model_defaults: bool = True
    """Whether --generation-config is auto."""

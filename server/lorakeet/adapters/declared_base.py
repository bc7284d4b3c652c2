"""Compares the base model that an adapter's config declares with the one that is served.

`base_model_name_or_path` is often a mirror or a local path, so it is never a reason to refuse.
"""

import re
from pathlib import PureWindowsPath

from lorakeet.models.spec import ModelSpec

_QUANTIZED = re.compile("bnb|[48][-_]?bit|gptq|awq|gguf|int[48]|fp8|nf4", re.IGNORECASE)
_QUANTIZED_SUFFIX = re.compile(
    r"([-_.](unsloth|bnb|[48]-?bit|gptq|awq|int4|fp8|nf4|w[48]a(8|16)|quantized|dynamic|static|block|g\d+))+$"
)
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@\S+)?/?")
_HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)")
_MAX_NAME_LENGTH = 1000


def declared_base_warning(declared: str, spec: ModelSpec, source: str) -> str | None:
    """`source` is the base model's repository on the hub, or else where it was read from."""
    declared = declared.strip()[:_MAX_NAME_LENGTH]
    served = [source, str(spec.folder or ""), spec.config.name_or_path or ""]
    # The owner does not count, since mirrors keep a model's name.
    names = set(map(_last_name, served))
    if spec.quantization:  # It is chosen to stand in for its original, on which adapters are mostly trained.
        names |= {_QUANTIZED_SUFFIX.sub("", name) for name in names}
    if not declared or _last_name(declared) in names - {""}:
        return None
    subject = f"The adapter names {declared!r:.200} as its base"
    if _QUANTIZED.search(_last_name(declared)):
        return f"{subject}, which looks quantized, so its answers may differ."
    if _hub_name(declared) and (hub_name := next(filter(None, map(_hub_name, served)), None)):
        return f"{subject}, but this model is {hub_name!r:.200}, so its answers may be wrong."
    return f"{subject}, which is not this model's name, so only its shapes could be checked."


def _hub_name(name_or_path: str) -> str:
    """`ORG/REPO`, also from a path in the Hugging Face cache. Empty for any other path."""
    if cached := _HUB_CACHE_FOLDER.search(name_or_path):
        return f"{cached[1]}/{cached[2]}"
    found = _HUB_NAME.fullmatch(name_or_path)
    return found[1] if found else ""


def _last_name(name_or_path: str) -> str:
    # A Windows path takes either kind of slash.
    return PureWindowsPath(_hub_name(name_or_path) or name_or_path).name.lower()

"""Compares the base model that an adapter's config declares with the one that is served.

`base_model_name_or_path` is often a mirror or a local path, so it is never a reason to refuse. A model in a
folder or a bucket seldom records its name, so a warning needs evidence that the two differ.
"""

import math
import re
from pathlib import Path, PureWindowsPath

from lorakeet.models.layout import Layout

_QUANTIZED = re.compile("bnb|[48][-_]?bit|gptq|awq|gguf|int[48]|fp8|nf4", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@\S+)?/?")
_HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)")
_SIZE = re.compile(r"(?<![^-_])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,2})?)([bm])(?![^-_])")
"""A word of a model's name such as `135m`, `0.5b` or `8x7b`."""
_SIZE_TOLERANCE = 2
"""Names round freely: gemma-7b has 8.5 billion parameters, and Mixtral-8x7B has 47."""
_MAX_NAME_LENGTH = 1000


class DeclaredBase:
    def __init__(self, declared: str, layout: Layout, served_name: str) -> None:
        """`served_name` is the base model's repository on the hub, if it came from there."""
        self._declared, self._layout = declared.strip()[:_MAX_NAME_LENGTH], layout
        self._folder = folder = layout.spec.folder or Path()
        self._served_name = (
            served_name or _hub_name(str(folder)) or _hub_name(layout.spec.config.name_or_path or "")
        )

    def is_the_served_model(self) -> bool:
        """The owner does not count, since mirrors keep a model's name."""
        return _last_name(self._declared) in {_last_name(self._served_name), self._folder.name.lower()} - {""}

    def warning(self) -> str | None:
        if not self._declared or self.is_the_served_model():
            return None
        subject = f"The adapter names {self._declared!r:.200} as its base"
        name = _last_name(self._declared)
        if _QUANTIZED.search(name):
            return f"{subject}, which looks quantized, so its answers may differ."
        if not _hub_name(self._declared):
            return None
        if self._served_name:
            return f"{subject}, but this model is {self._served_name!r:.200}, so its answers may be wrong."
        if sizes := _stated_sizes(name):
            count = _num_parameters(self._layout)
            if not any(count / _SIZE_TOLERANCE < size < count * _SIZE_TOLERANCE for size in sizes):
                return (
                    f"{subject}, but this model has about {count:,} parameters, so its answers may be wrong."
                )
        return None


def _hub_name(name_or_path: str) -> str:
    """`ORG/REPO`, also from a path in the Hugging Face cache. Empty for any other path."""
    if cached := _HUB_CACHE_FOLDER.search(name_or_path):
        return f"{cached[1]}/{cached[2]}"
    found = _HUB_NAME.fullmatch(name_or_path)
    return found[1] if found else ""


def _last_name(name_or_path: str) -> str:
    # A Windows path takes either kind of slash.
    return PureWindowsPath(_hub_name(name_or_path) or name_or_path).name.lower()


def _stated_sizes(name: str) -> list[float]:
    return [
        int(experts or 1) * float(number) * (1e9 if unit == "b" else 1e6)
        for experts, number, unit in _SIZE.findall(name)
    ]


def _num_parameters(layout: Layout) -> int:
    """Without norms and biases."""
    spec = layout.spec
    tables = 1 if spec.tie_word_embeddings else 2
    return sum(map(math.prod, layout.shapes.values())) + tables * spec.vocab_size * spec.hidden_size

"""Reads the file of `--tenants`, and follows its changes.

No message quotes a value or a line of the file, since either may be a key.
"""

import asyncio
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from lorakeet.api.tenants.callers import Callers
from lorakeet.common.errors import LorakeetError
from lorakeet.common.tenants import Limits, Tenancy, Tenant, stored_key_digest

logger = logging.getLogger(__name__)

MAX_BYTES = 4 << 20
MAX_DEPTH = 16
MAX_VALUES = 1_000_000
"""Keys and adapter names of all tenants together, however often YAML's aliases repeat a list."""

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
_Count = Annotated[int, Field(ge=0, le=10**15)]


class InvalidTenantsError(LorakeetError):
    pass


class _Strict(BaseModel):
    """A misspelt field is an error: ignored, it would lift a limit."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)


class _Limits(_Strict):
    concurrent_requests: _Count | None = None
    tokens_per_minute: _Count | None = None


class _Entry(_Strict):
    name: str = Field(pattern=f"^{_NAME}$")
    api_keys: list[str]
    adapters: list[str] | None = None
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    limits: _Limits | None = None


class _Loader(yaml.CSafeLoader):
    """Scalars stay text, so that a key `0123` or an adapter `no` is what was typed. Null stays null."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise InvalidTenantsError(
                    f"line {key.start_mark.line + 1} repeats a field of its entry. "
                    "Remove it, or start a new tenant with `- name:`"
                )
            seen.add(key.value)
        # Merging in place would make an anchored entry seem to repeat the fields that it overrides.
        return super().construct_mapping(yaml.MappingNode(node.tag, list(node.value)), deep)


def parse(data: bytes, full_access: Collection[str] = ()) -> Tenancy:
    """`full_access` holds the digests of the server's other keys."""
    entries = _load_yaml(data)
    if not isinstance(entries, list):
        raise InvalidTenantsError(
            "it must be a list of tenants, each starting with `- name:`. Write [] for none"
        )
    tenants: dict[str, Tenant] = {}
    owners = dict.fromkeys(full_access, "a key of --api-key or --api-keys-dir")
    values = 0
    for number, entry in enumerate(entries, 1):
        name = entry.get("name") if isinstance(entry, dict) else None
        label = f"entry {number}" + (
            f" ({name})" if isinstance(name, str) and re.fullmatch(_NAME, name) else ""
        )
        tenant = _tenant(entry, label)
        if tenant.name in tenants:
            raise InvalidTenantsError(f"{label} has the name of an earlier entry")
        own = f"a key of {label}"
        for index, digest in enumerate(tenant.key_digests):
            if owners.setdefault(digest, own) != own:
                raise InvalidTenantsError(
                    f"{label}: apiKeys.{index} is also {owners[digest]}. Give each tenant keys of its own"
                )
        if (values := values + len(tenant.key_digests) + len(tenant.adapters)) > MAX_VALUES:
            raise InvalidTenantsError(f"it lists over {MAX_VALUES:,} keys and adapters")
        tenants[tenant.name] = tenant
    return Tenancy(tenants=list(tenants.values()))


def _load_yaml(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise InvalidTenantsError(f"it is larger than {MAX_BYTES >> 20} MiB")
    try:
        depth = 0
        for event in yaml.parse(data, _Loader):  # libyaml builds nested values by recursion, in C
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InvalidTenantsError(f"it is nested over {MAX_DEPTH} deep")
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InvalidTenantsError(_syntax_error(error, data)) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError):
        raise InvalidTenantsError("it is not plain YAML text, in UTF-8 or UTF-16") from None


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
    cause = error.problem if is_syntax else "it has a tag, an alias or a second document"
    hints = ['Write "*" in quotes'] if "alias" in (error.context or "") else []
    for number, text in enumerate(data.splitlines()[:line], 1):
        if not hints and (text.lstrip(b" ").startswith(b"\t") or "\N{NO-BREAK SPACE}".encode() in text):
            hints.append(f"Line {number} has a tab or a no-break space: write plain spaces")
    return ". ".join([f"line {line} is not valid YAML: {cause}", *hints])


def _tenant(fields: object, label: str) -> Tenant:
    if isinstance(fields, dict) and fields.get("adapters") == "*":
        fields = fields | {"adapters": ["*"]}
    try:
        entry = _Entry.model_validate(fields)
    except ValidationError as error:
        problems = error.errors(include_input=False)
        problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
        path = ".".join(map(str, problem["loc"]))
        known = _Limits if path.startswith("limits") else _Entry
        names = ", ".join(field.alias or "" for field in known.model_fields.values())
        cause = {
            "extra_forbidden": f"there is no such field; there are {names}",
            "model_type": f"it must be a mapping of {names}",
            "list_type": "it must be a list, as in [a, b]",
            "string_pattern_mismatch": "it must be 1 to 63 ASCII letters, digits, `_`, `.` or `-`",
        }.get(problem["type"], problem["msg"])
        raise InvalidTenantsError(": ".join(filter(None, [label, path[:100], cause]))) from None
    digests = [stored_key_digest(key.encode(errors="surrogatepass")) for key in entry.api_keys]
    if None in digests:
        raise InvalidTenantsError(
            f"{label}: apiKeys.{digests.index(None)} is empty, or is not one line of text"
        )
    return Tenant(
        name=entry.name,
        key_digests=[digest for digest in digests if digest],
        adapters=entry.adapters or [],
        weight=entry.weight,
        limits=Limits(**(entry.limits or _Limits()).model_dump()),
    )


class TenantsFile:
    def __init__(self, path: Path, callers: Callers) -> None:
        """Raises if the file is invalid, since there is no last good one yet."""
        self._path, self._callers = path, callers
        self.valid = True
        self._applied = self._read()
        try:
            callers.apply(self._parse(self._applied))
        except InvalidTenantsError as error:
            raise LorakeetError(f"--tenants: {path}: {error}") from None

    async def follow(self, every_seconds: float = 0.25) -> None:
        """Runs until it is cancelled. A change counts once two reads agree: half of a file that is being
        written may be valid, and lack a tenant's limits.
        """
        previous = self._applied
        while True:
            await asyncio.sleep(every_seconds)
            content = await asyncio.to_thread(self._read)
            if content == previous != self._applied:
                self._applied = content
                try:
                    tenancy = await asyncio.to_thread(self._parse, content)
                except InvalidTenantsError as error:
                    self.valid = False
                    logger.error("%s is refused, and the last good tenants stay: %s", self._path, error)
                else:
                    self.valid = True
                    self._callers.apply(tenancy)
                    logger.info("%s has changed, and lists %d tenants", self._path, len(tenancy.tenants))
            previous = content

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            with self._path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            return f"it cannot be read: {error.strerror}"

    def _parse(self, content: bytes | str) -> Tenancy:
        if isinstance(content, str):
            raise InvalidTenantsError(content)
        return parse(content, self._callers.keys.digests())

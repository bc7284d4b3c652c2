"""Where a model or an adapter comes from. Parsing a source opens no file and no connection."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from lorakeet.common.errors import LorakeetError

MAX_LENGTH = 1024
SYNTAX = (
    "hf://ORG/REPO[@REVISION][/FOLDER], oci://REGISTRY/REPOSITORY[:TAG][@sha256:DIGEST][/FOLDER], "
    "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or pvc://CLAIM/PATH"
)
CA_KEY = "ca.crt"
DOCKER_CONFIG_KEY = ".dockerconfigjson"
CREDENTIAL_KEYS = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_CA_BUNDLE",
    "AWS_SKIP_SIGNATURE",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BASE_URL",
    "GOOGLE_SKIP_SIGNATURE",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_SKIP_SIGNATURE",
    DOCKER_CONFIG_KEY,
    "OCI_PLAIN_HTTP",
    CA_KEY,
)
"""The keys of a user's Secret that a source is opened with. Others are ignored."""

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_PATH = r"(?:/(?P<path>.*))?"
_HUB = re.compile(rf"hf://(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>refs/pr/\d+|[^/\s]+))?{_PATH}")
_BUCKET = re.compile(rf"(?P<scheme>s3|gs|az)://(?P<bucket>{_NAME}){_PATH}")
_CLAIM = re.compile(rf"pvc://(?P<claim>[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?){_PATH}")
_REGISTRY = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"oci://(?P<registry>{_REGISTRY})/(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    rf"(?:/?|(?=[:@])(?::(?P<tag>{_NAME}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?{_PATH})"
)
_OWNER = re.compile(rf"(?P<scheme>hf(?=://{_NAME}/?$)|oci(?=://{_REGISTRY}/?$))://(?P<name>[^/]+)/?")
_BARE_HUB_NAME = re.compile(rf"{_NAME}/{_NAME}(?:@\S+)?")


class InvalidSourceError(LorakeetError):
    """The text names no source."""


@dataclass(frozen=True)
class Hub:
    repo: str
    revision: str | None = None
    folder: str = ""


@dataclass(frozen=True)
class Bucket:
    scheme: str
    """`s3`, `gs` or `az`."""
    bucket: str
    prefix: str = ""


@dataclass(frozen=True)
class Image:
    """An artifact or a container image in an OCI registry."""

    registry: str
    repository: str
    reference: str = ""
    """A digest or a tag. Empty is `latest`."""
    folder: str = ""


@dataclass(frozen=True)
class Claim:
    claim: str
    path: str = ""


@dataclass(frozen=True)
class Folder:
    path: Path


Source = Hub | Bucket | Image | Claim | Folder


def parse(uri: str) -> Hub | Bucket | Image | Claim:
    """Reads a source as a resource gives it. Paths come back with no empty or `.` segment."""
    if len(uri) > MAX_LENGTH or not uri.isprintable():
        raise InvalidSourceError(f"a source must be at most {MAX_LENGTH} printable characters")
    if match := _HUB.fullmatch(uri):
        revision = match["revision"] and unquote(match["revision"])
        return Hub(match["repo"], revision, _inner_path(match))
    if match := _BUCKET.fullmatch(uri):
        return Bucket(match["scheme"], match["bucket"], _inner_path(match))
    if match := _IMAGE.fullmatch(uri):
        reference = match["digest"] or match["tag"] or ""
        return Image(match["registry"].lower(), match["repository"], reference, _inner_path(match))
    if match := _CLAIM.fullmatch(uri):
        return Claim(match["claim"], _inner_path(match))
    # The text is not repeated: a mistaken URL may hold a password or a signature.
    raise InvalidSourceError(f"this is not a source. Write {SYNTAX}")


def parse_argument(text: str) -> Source:
    """Reads a source as a person types it: also a folder, or `ORG/REPO` where no such folder exists."""
    text = text.strip()
    if "://" in text:
        return parse(text)
    if not text or len(text) > MAX_LENGTH or not text.isprintable():
        raise InvalidSourceError(f"a source must be 1 to {MAX_LENGTH} printable characters")
    # os.path's versions never raise, whatever the name's length and whoever `~name` is.
    path = os.path.expanduser(text)  # noqa: PTH111
    if _BARE_HUB_NAME.fullmatch(text) and not os.path.exists(path):  # noqa: PTH110
        return parse(f"hf://{text}")
    return Folder(Path(path).absolute())


def hub_repository(text: str) -> str:
    """The `ORG/REPO` of a source on the hub, and "" for any other."""
    source = parse_argument(text)
    return source.repo if isinstance(source, Hub) else ""


def model_name(text: str) -> str:
    """What adapters' declared bases are compared with: the repository on the hub, or else the source."""
    source = parse_argument(text)
    return source.repo if isinstance(source, Hub) else "" if isinstance(source, Folder) else text.strip()


def at_revision(text: str, revision: str) -> str:
    """The source for --revision. Only one on the hub has revisions, and it may name just one."""
    source = parse_argument(text)
    if not isinstance(source, Hub):
        raise InvalidSourceError("--revision is for a model on the hub, which this is not. Leave it out")
    if source.revision not in (None, revision):
        raise InvalidSourceError(f"--revision is {revision}, but the source names {source.revision}")
    return f"hf://{source.repo}@{quote(revision, safe='')}/{source.folder}".rstrip("/")


def join(text: str, subfolder: str) -> str:
    """The source that names a subfolder of another. A bare hub name needs its scheme, an image its tag."""
    scheme = "hf://" if "://" not in text and hub_repository(text) else ""
    source = parse_argument(text)
    tag = ":latest" if isinstance(source, Image) and not source.reference else ""
    return f"{scheme}{text.strip().rstrip('/')}{tag}/{subfolder}"


def prefix_segments(prefix: str) -> tuple[str, ...]:
    """Reads one of a tenant's `sources`: any source, or `hf://ORG`, or `oci://REGISTRY`."""
    if match := _OWNER.fullmatch(prefix):
        return match["scheme"], match["name"].lower() if match["scheme"] == "oci" else match["name"]
    source = parse(prefix)
    if "*" in prefix:
        raise InvalidSourceError(f"{prefix} is a prefix, which covers all below it. Write it without '*'")
    if getattr(source, "revision", None) or getattr(source, "reference", None):
        raise InvalidSourceError(f"{prefix} is a prefix, which covers every revision and tag. Name none")
    return _segments(source)


def covers(prefixes: Sequence[str], source: str) -> bool:
    """Whether a source is at or below one of the prefixes, compared by whole segments of the path."""
    parsed = parse(source)
    segments = _segments(parsed)
    # Some stores and proxies decode a path again, or take a backslash for a slash.
    written = "/".join([*segments, getattr(parsed, "revision", None) or ""])
    if ".." in re.split(r"[/\\]", unquote(written)):
        return False
    return any(segments[: len(prefix)] == prefix for prefix in map(prefix_segments, prefixes))


def _segments(source: Hub | Bucket | Image | Claim) -> tuple[str, ...]:
    match source:
        case Hub():
            path = f"hf/{source.repo}/{source.folder}"
        case Bucket():
            path = f"{source.scheme}/{source.bucket}/{source.prefix}"
        case Image():
            # Without the folder, so that `team:v1/search` is not taken for the repository `team/search`.
            path = f"oci/{source.registry}/{source.repository}"
        case Claim():
            path = f"pvc/{source.claim}/{source.path}"
    return tuple(path.rstrip("/").split("/"))


def _inner_path(match: re.Match[str]) -> str:
    segments = [segment for segment in (match["path"] or "").split("/") if segment not in ("", ".")]
    if ".." in segments:
        raise InvalidSourceError(f"{match.string} has '..' in its path. Write the path without it")
    return "/".join(segments)

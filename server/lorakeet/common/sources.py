"""Where a model or an adapter comes from. Parsing a source opens no file and no connection."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lorakeet.common.errors import LorakeetError

MAX_LENGTH = 1024
FORMS = "hf://ORG/REPO[@REVISION][/FOLDER], s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or pvc://CLAIM/PATH"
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
)
"""The keys of a user's Secret that a source is opened with. Others are ignored."""

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_PATH = r"(?:/(?P<path>.*))?"
_HUB = re.compile(rf"hf://(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>refs/pr/\d+|[^/\s]+))?{_PATH}")
_BUCKET = re.compile(rf"(?P<scheme>s3|gs)://(?P<bucket>{_NAME}){_PATH}")
_CLAIM = re.compile(rf"pvc://(?P<claim>[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?){_PATH}")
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
    """`s3` or `gs`."""
    bucket: str
    prefix: str = ""


@dataclass(frozen=True)
class Claim:
    claim: str
    path: str = ""


@dataclass(frozen=True)
class Folder:
    path: Path


Source = Hub | Bucket | Claim | Folder


def parse(uri: str) -> Hub | Bucket | Claim:
    """Reads a source as a resource gives it. Paths come back with no empty or `.` segment."""
    if len(uri) > MAX_LENGTH or not uri.isprintable():
        raise InvalidSourceError(f"a source must be at most {MAX_LENGTH} printable characters")
    if match := _HUB.fullmatch(uri):
        revision = match["revision"] and unquote(match["revision"])
        return Hub(match["repo"], revision, _inner_path(match))
    if match := _BUCKET.fullmatch(uri):
        return Bucket(match["scheme"], match["bucket"], _inner_path(match))
    if match := _CLAIM.fullmatch(uri):
        return Claim(match["claim"], _inner_path(match))
    # The text is not repeated: a mistaken URL may hold a password or a signature.
    raise InvalidSourceError(f"this is not a source. Write {FORMS}")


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


def join(text: str, subfolder: str) -> str:
    """The source that names a subfolder of another. A bare hub name needs its scheme to take one."""
    scheme = "hf://" if "://" not in text and hub_repository(text) else ""
    return f"{scheme}{text.strip().rstrip('/')}/{subfolder}"


def _inner_path(match: re.Match[str]) -> str:
    segments = [segment for segment in (match["path"] or "").split("/") if segment not in ("", ".")]
    if ".." in segments:
        raise InvalidSourceError(f"{match.string} has '..' in its path. Write the path without it")
    return "/".join(segments)

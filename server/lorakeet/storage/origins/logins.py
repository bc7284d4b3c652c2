"""Finds a registry's login in a Docker config, as a `dockerconfigjson` Secret or `docker login` holds it."""

import base64
import os
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from lorakeet.common.sources import Image
from lorakeet.storage.errors import SourceDeniedError

DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")

Login = tuple[str, str]
"""A user name and a password."""


class _Entry(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""


class _Config(msgspec.Struct):
    """Credential helpers are left out on purpose: a Secret must not name a program to run."""

    auths: dict[str, _Entry] = {}


def find_login(config: str, name: str, image: Image) -> Login | None:
    """Takes the most specific entry that covers the image. `name` is the config's name in messages."""
    try:
        auths = msgspec.json.decode(config, type=_Config).auths
        for key in sorted((key for key in auths if _covers(key, image)), key=_specificity, reverse=True):
            entry = auths[key]
            if entry.auth:
                user, password = base64.b64decode(entry.auth).decode().rstrip("\r\n").split(":", 1)
                return user, password
            if entry.username:
                return entry.username, entry.password
    except (msgspec.DecodeError, ValueError):
        raise SourceDeniedError(
            f"{name} is not a Docker config with USER:PASSWORD logins. "
            "Make it with `kubectl create secret docker-registry`"
        ) from None
    return None


def own_login(image: Image) -> Login | None:
    """From the file that `docker login` and `oras login` write."""
    path = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json")
    try:
        config = path.expanduser().read_text("utf-8-sig", errors="replace")
    except (OSError, RuntimeError):
        return None
    return find_login(config, str(path), image)


def _split(key: str) -> tuple[str, list[str]]:
    """A key is `HOST`, `*.DOMAIN` or `HOST/PATH`, perhaps written as the URL of the registry's API."""
    host, *path = key.strip().rpartition("://")[2].rstrip("/").split("/")
    return host.lower(), path[1:] if path[:1] in (["v1"], ["v2"]) else path


def _covers(key: str, image: Image) -> bool:
    host, path = _split(key)
    same_host = host == image.registry or {host, image.registry} <= set(DOCKER_HUB)
    wildcard = host.count(".") == image.registry.count(".") and fnmatchcase(image.registry, host)
    return (same_host or wildcard) and image.repository.split("/")[: len(path)] == path


def _specificity(key: str) -> tuple[int, bool]:
    host, path = _split(key)
    return len(path), "*" not in host

"""Shared argument parsing: a LORAKEET_* environment variable for each flag, and the value types."""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lorakeet.commands import config_file
from lorakeet.common.errors import LorakeetError

N = TypeVar("N", int, float)

_BOOLEANS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class _Formatter(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.nargs != 0 and action.default not in (None, [], "")
        return f"{action.help} (default: %(default)s)" if shown else action.help or ""


class Parser(argparse.ArgumentParser):
    """A flag that is not given comes from --config's file, or else from its variable, or is its default."""

    def __init__(self, **options: Any) -> None:
        epilog = "Every flag has a variable: --some-flag is LORAKEET_SOME_FLAG."
        super().__init__(allow_abbrev=False, epilog=epilog, formatter_class=_Formatter, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        # vLLM takes --max_model_len for --max-model-len.
        words = [
            re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
            for word in (sys.argv[1:] if args is None else args)
        ]
        given = {word.partition("=")[0] for word in words}
        in_file = self._read_config_file(words) if "--config" in self._option_string_actions else {}
        for action in self._actions:
            if not action.option_strings or action.dest == "help" or given & set(action.option_strings):
                continue
            if action in in_file:
                action.default, action.required = in_file[action], False
                continue
            flag = next(flag for flag in action.option_strings if flag.startswith("--"))
            variable = "LORAKEET_" + flag[2:].replace("-", "_").upper()
            text = os.environ.get(variable, "")
            # Kubernetes sets LORAKEET_PORT=tcp://... in every pod beside a Service named lorakeet.
            if text and not text.startswith("tcp://"):
                try:
                    action.default, action.required = _parse_variable(action, text), False
                except (ValueError, argparse.ArgumentTypeError) as error:
                    self.error(f"{variable}: {error}")
        return super().parse_known_args(words, namespace)

    def _read_config_file(self, words: list[str]) -> dict[argparse.Action, object]:
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", default=os.environ.get("LORAKEET_CONFIG"))
        if not (file := finder.parse_known_args(words)[0].config):
            return {}
        values, where = {}, f"--config {file}"
        try:
            for flag, text in config_file.read_flags(Path(file)).items():
                where, action = f"--config {file}: {flag[2:]}", self._option_string_actions.get(flag)
                if action is None or action.dest in ("help", "config"):
                    raise ValueError("this is not a flag that the file can give")
                value = (
                    _parse_variable(action, text)
                    if action.nargs == 0 and isinstance(text, str)
                    else _convert(action, [text] if isinstance(text, str) else text)
                )
                is_negation = isinstance(action, argparse.BooleanOptionalAction) and flag.startswith("--no-")
                values[action] = not value if is_negation else value
        except (ValueError, argparse.ArgumentTypeError) as error:
            self.error(f"{where}: {error}")
        return values


def _parse_variable(action: argparse.Action, text: str) -> object:
    if action.nargs == 0:
        if text.strip().lower() not in _BOOLEANS:
            raise ValueError(f"write true or false, not {text!r}")
        return _BOOLEANS[text.strip().lower()]
    is_list = action.nargs in ("+", "*")
    return _convert(action, shlex.split(text) if is_list and len(text.split()) > 1 else [text.strip()])


def _convert(action: argparse.Action, words: list[str]) -> object:
    is_list = action.nargs in ("+", "*")
    if not is_list and (len(words) != 1 or action.nargs == 0):
        raise ValueError("give one value, not a list")
    values = [action.type(word) if callable(action.type) else word for word in words]
    for word, value in zip(words, values, strict=True):
        if action.choices and value not in action.choices:
            raise ValueError(f"choose from {', '.join(action.choices)}, not {word!r}")
    return values if is_list else values[0]


def between(kind: Callable[[str], N], low: float, high: float = math.inf) -> Callable[[str], N]:
    def number(text: str) -> N:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


positive = between(int, 1)


def size(text: str) -> int:
    """Bytes, as Kubernetes writes them (8Gi, 500M) or as people do (8GiB, 500 MB)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"write a size such as 8Gi, 500M or plain bytes, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def token_count(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    scale = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}.get(text[-1:])
    return positive(str(int(between(float, 0)(text[:-1]) * scale)) if scale else text)


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"write a JSON object, as in '{{\"name\": 1}}', not {text!r}")


def read_text(file: Path, flag: str) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LorakeetError(f"{flag}: cannot read {file} as UTF-8 text: {error}") from None
    if not text.strip():
        raise LorakeetError(f"{flag}: {file} is empty")
    return text


def api_key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the key is empty. Give a key, or leave the flag out")
    return text.strip()


def server_url(text: str) -> str:
    """Normalizes a server's URL: adds a missing scheme, and strips a trailing `/v1` or route."""
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", url.rstrip("/"))
    raise argparse.ArgumentTypeError(f"write a URL such as http://127.0.0.1:8000, not {text!r}")

"""`lorakeet serve`: its flags. `startup.py` acts on them."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from lorakeet.commands import Commands, text_flags, vllm_flags
from lorakeet.commands.flags import api_key, between, json_object, positive, server_url, size, token_count
from lorakeet.common.errors import LorakeetError
from lorakeet.common.tracing import otlp_endpoint

_DTYPE_NAMES = {"half": "float16", "float": "float32"}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}


def _adapter(text: str) -> tuple[str, str]:
    """NAME=SOURCE, or vLLM's JSON form."""
    try:
        if text.lstrip().startswith("{"):
            fields = json.loads(text)
            name, source = str(fields["name"]), str(fields["path"])
        else:
            name, source = text.split("=", 1)
    except (ValueError, KeyError):
        name = source = ""
    if not name or not source:
        raise argparse.ArgumentTypeError(f'write NAME=SOURCE or {{"name": ..., "path": ...}}, not {text!r}')
    return name, source


def _origins(text: str) -> list[str]:
    """One origin, or vLLM's JSON list of them."""
    try:
        origins = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
        origins = [origin.strip().rstrip("/") for origin in origins]
    except (ValueError, AttributeError):
        origins = [""]
    if not all(re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin) for origin in origins):
        raise argparse.ArgumentTypeError(
            f"write * or an origin such as https://app.example.com, not {text!r}"
        )
    return [origin.lower() for origin in origins]


def _dtype(text: str) -> str:
    return _DTYPE_NAMES.get(text, text)


def _quantization(text: str) -> str | None:
    if text not in ("fp8", "None", "none"):
        raise argparse.ArgumentTypeError(
            f"only fp8 is made at load, not {text!r}. A quantized checkpoint needs no flag"
        )
    return text if text == "fp8" else None


def _kv_cache_dtype(text: str) -> str:
    return "fp8" if text == "fp8_e4m3" else text


def _model_len(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def add_parser(commands: Commands) -> None:
    summary = "serve a model and its adapters over OpenAI's API"
    parser = commands.add_parser("serve", help=summary, description=summary, usage="%(prog)s MODEL [flags]")
    parser.set_defaults(run=run)
    add_engine_flags(parser)
    add_server_flags(parser)
    vllm_flags.add_flags(parser)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Those that `run-batch` takes too."""
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="flags in YAML; the command line overrules it")
    add("--max-body-size", type=size, default="8Mi", metavar="SIZE", help="of a request")
    add("--log-format", choices=["text", "json"], default="text", help="json writes one object a line")
    add(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="the least that is logged",
    )

    add = parser.add_argument_group("model").add_argument
    add("source", nargs="?", metavar="MODEL", help="a folder, a hub name, or an hf://, s3:// or gs:// source")
    add("--model", help="the same as MODEL")
    add("--served-model-name", **_SEVERAL, metavar="NAME", help="its names in requests (default: MODEL)")
    add(
        "--dtype",
        type=_dtype,
        choices=["auto", "bfloat16", "float16", "float32"],
        default="auto",
        help="of weights and activations",
    )
    add(
        "--quantization",
        "-q",
        type=_quantization,
        metavar="fp8",
        help="quantize a 16-bit checkpoint as it loads; a quantized one needs no flag",
    )
    add("--revision", help="a branch, tag or commit of a model on the hub")
    add(
        "--max-model-len",
        type=_model_len,
        metavar="N",
        help="the most tokens in a prompt and its answer (default: auto, as many as fit)",
    )
    add("--hf-overrides", type=json_object, metavar="JSON", help="fields that replace those of config.json")
    add("--tokenizer", metavar="SOURCE", help="another model, whose tokenizer and chat template are used")
    add("--override-generation-config", type=json_object, metavar="JSON", help="sampling defaults")
    add(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="dummy makes random weights",
    )

    text_flags.add_flags(parser)

    add = parser.add_argument_group("adapters").add_argument
    add(
        "--lora-modules",
        **_SEVERAL,
        type=_adapter,
        default=[],
        metavar="NAME=SOURCE",
        help="adapters to serve; 'NAME=RUN/checkpoint-*' serves each match as NAME-checkpoint-N",
    )
    add("--adapter-device-memory", type=size, metavar="SIZE", help="for adapters on each GPU, such as 8Gi")
    add("--adapter-host-memory", type=size, metavar="SIZE", help="for adapters in host memory")
    add("--adapter-disk", type=size, metavar="SIZE", help="for adapters in the cache folder")
    add("--cache-dir", type=Path, metavar="DIR", help="for downloads (default: ~/.cache/lorakeet)")
    add("--model-cache-dir", "--download-dir", type=Path, metavar="DIR", help="for the base model's alone")

    add = parser.add_argument_group("engine").add_argument
    add("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto takes a GPU if there is one")
    add("--tensor-parallel-size", "-tp", type=positive, default=1, metavar="N", help="ranks, one GPU each")
    add(
        "--gpu-memory-utilization",
        type=between(float, 0.01, 1),
        default=0.9,
        metavar="SHARE",
        help="of each GPU's memory",
    )
    add("--kv-cache-memory-bytes", type=size, metavar="SIZE", help="for each rank's KV cache")
    add(
        "--kv-cache-dtype",
        type=_kv_cache_dtype,
        choices=["auto", "fp8"],
        default="auto",
        help="fp8 halves a 16-bit cache; auto is --dtype",
    )
    add("--max-num-seqs", type=positive, default=256, metavar="N", help="the most sequences in a batch")
    add("--max-num-batched-tokens", type=token_count, metavar="N", help="the most tokens in a step")
    add("--enforce-eager", action="store_true", help="use no CUDA graphs")
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="reuse the KV cache of earlier prompts (default: on)",
    )
    add("--seed", type=int, metavar="N", help="starts the seeds of requests that have none (default: random)")
    add(
        "--max-logprobs",
        type=between(int, -1),
        default=20,
        metavar="N",
        help="the most alternatives that a request may ask for; -1 is the whole vocabulary",
    )
    add(
        "--logprobs-mode",
        choices=["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"],
        default="raw_logprobs",
        help="processed values are after penalties, temperature, top-k and top-p",
    )
    add("--threads", type=positive, metavar="N", help="of each rank (default: from the CPU limit)")


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=between(int, 0, 65535), default=8000, help="0 takes a free one")
    add("--api-key", **_SEVERAL, type=api_key, metavar="KEY", help="callers must give one of these")
    add("--api-keys-dir", type=Path, metavar="DIR", help="or the content of a file in this folder")
    add("--allow-runtime-adapters", action="store_true", help="let callers load and unload adapters")
    add(
        "--allowed-origins",
        **_SEVERAL,
        type=_origins,
        metavar="ORIGIN",
        help="web pages there may call the server; '*' is any (default: none)",
    )
    add(
        "--max-queued",
        type=between(int, 0),
        default=4096,
        metavar="N",
        help="sequences that may wait beyond a full batch",
    )
    add(
        "--max-adapter-labels",
        type=between(int, 0),
        default=256,
        metavar="N",
        help="adapters that metrics tell apart",
    )
    add(
        "--drain-seconds",
        type=between(float, 0),
        default=60,
        metavar="N",
        help="how long requests may go on after SIGTERM",
    )
    add(
        "--engine-timeout",
        type=between(float, 1),
        default=60,
        metavar="N",
        help="seconds in one step after which requests in flight fail, and /health with them",
    )
    add("--metrics-need-key", action="store_true", help="/metrics asks for an API key too")
    add("--access-log", action="store_true", help="log one line for each request, without its text")
    add(
        "--otlp-traces-endpoint",
        type=otlp_endpoint,
        metavar="URL",
        help="an OTLP/HTTP receiver for OpenTelemetry spans, such as http://collector:4318",
    )

    add = parser.add_argument_group("tenants").add_argument
    add("--tenants", type=Path, metavar="FILE", help="YAML: each tenant's keys, adapters and limits; watched")
    add(
        "--peers",
        **_SEVERAL,
        type=server_url,
        metavar="URL",
        help="other servers with the same admin token, with which limits are shared",
    )

    add = parser.add_argument_group("set by the operator").add_argument
    add("--admin-token-file", type=Path, metavar="FILE", help="turns on /admin, behind this token")
    add("--catalog", type=Path, metavar="FILE", help="the deployment's adapters; watched")
    add("--claims-dir", type=Path, metavar="DIR", help="pvc://CLAIM/x is DIR/CLAIM/x")
    add("--model-credentials-dir", type=Path, metavar="DIR", help="a mounted Secret that opens MODEL")
    add("--model-pin", metavar="JSON", help="the revision that MODEL must have")
    add("--pod-name", default="", metavar="NAME", help="this pod's name in the catalog")


def check_engine_flags(args: argparse.Namespace) -> None:
    args.model = args.source or args.model
    if not args.model:
        raise LorakeetError("name a model, as in: lorakeet serve HuggingFaceTB/SmolLM2-135M-Instruct")
    vllm_flags.log_unneeded(args)


def run(args: argparse.Namespace) -> None:
    check_engine_flags(args)
    if args.peers and not args.admin_token_file:
        raise LorakeetError("--peers needs --admin-token-file, with the same token on every server")
    if args.metrics_need_key and not (args.tenants or args.catalog or args.api_key or args.api_keys_dir):
        raise LorakeetError("--metrics-need-key needs keys: give --api-key, --api-keys-dir or --tenants")

    from lorakeet.commands import startup

    startup.serve(args)

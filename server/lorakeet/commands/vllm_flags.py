"""vLLM's flags that ask nothing of Lorakeet, so that a command line can be copied as it is."""

import argparse
import functools
import logging

logger = logging.getLogger(__name__)

_BY_BYTES = "adapters of any rank share a budget in bytes"
# vLLM's flags that Lorakeet has no use for: whether each takes a value, and why it is not needed.
_NOT_NEEDED = {
    "--enable-lora": (False, "adapters are always on"),
    "--max-loras": (True, f"{_BY_BYTES}, --adapter-device-memory"),
    "--max-lora-rank": (True, f"{_BY_BYTES}, --adapter-device-memory"),
    "--max-cpu-loras": (True, f"{_BY_BYTES}, --adapter-host-memory"),
    "--lora-dtype": (True, "adapters take the model's type"),
    "--lora-extra-vocab-size": (True, "an adapter brings as many added tokens as it has"),
    "--fully-sharded-loras": (False, "each rank reads only its shard of an adapter"),
    "--enable-chunked-prefill": (False, "long prompts are always prefilled in chunks"),
    "--enable-auto-tool-choice": (False, "automatic tool calls are on wherever their format is known"),
    "--enable-prompt-tokens-details": (False, "usage always counts cached tokens"),
    "--disable-log-requests": (False, "requests are logged only with --access-log"),
    "--no-enable-log-requests": (False, "requests are logged only with --access-log"),
    "--disable-uvicorn-access-log": (False, "requests are logged only with --access-log"),
    "--disable-log-stats": (False, "statistics are at /metrics, not in the log"),
    "--swap-space": (True, "a preempted request is recomputed"),
    "--trust-remote-code": (False, "a model's own code never runs"),
    "--enable-sleep-mode": (False, "adapters are replaced while the server runs"),
    "--scheduling-policy": (
        True,
        "flows share the engine fairly, and priority always orders a flow's requests",
    ),
    "--async-scheduling": (False, "scheduling always overlaps a GPU's steps"),
    "--disable-custom-all-reduce": (False, "ranks always use NCCL"),
    "--distributed-executor-backend": (True, "ranks are processes on one machine"),
    "--uvicorn-log-level": (True, "--log-level covers the whole server"),
    "--language-model-only": (False, "only a model's text side is loaded"),
    "--limit-mm-per-prompt": (True, "only a model's text side is loaded"),
    "--block-size": (True, "blocks have 16 tokens"),
    "--compilation-config": (True, "nothing is compiled with torch.compile"),
    "--max-seq-len-to-capture": (True, "CUDA graphs serve every length"),
}
# Those that name a feature which Lorakeet lacks, with the values that leave it off.
_NEUTRAL_VALUES = {
    "--pipeline-parallel-size": (("1",), "use --tensor-parallel-size"),
    "--data-parallel-size": (("1",), "run more replicas"),
    "--api-server-count": (("1",), "run more replicas"),
    "--cpu-offload-gb": (("0", "0.0"), "weights stay on the GPU"),
    "--tokenizer-mode": (("auto", "hf"), "tokenizers are read as transformers reads them"),
    "--config-format": (("auto", "hf"), "models are read as transformers saves them"),
    "--model-impl": (("auto", "vllm"), "models run on Lorakeet's own code"),
    "--runner": (("auto", "generate"), "to classify, serve an adapter with a score head"),
    "--task": (("auto", "generate"), "to classify, serve an adapter with a score head"),
    "--convert": (("auto", "none"), "to classify, serve an adapter with a score head"),
    "--response-role": (("assistant",), "answers are the assistant's"),
    "--chat-template-content-format": (("auto",), "it is learnt from the template"),
    "--guided-decoding-backend": (("auto", "guidance"), "grammars run on llguidance"),
    "--num-scheduler-steps": (("1",), "scheduling already overlaps a GPU's steps"),
}
_SHORT_NAMES = {
    "--pipeline-parallel-size": ["-pp"],
    "--data-parallel-size": ["-dp"],
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("vLLM's, accepted and not needed").add_argument
    for flag, (takes_value, reason) in _NOT_NEEDED.items():
        if takes_value:
            add(flag, dest=flag, metavar="X", help=reason)
        else:
            add(flag, dest=flag, action="store_true", help=reason)
    for flag, (values, reason) in _NEUTRAL_VALUES.items():
        check = functools.partial(_neutral, values, reason)
        add(flag, *_SHORT_NAMES.get(flag, ()), dest=flag, type=check, metavar=values[0], help=reason)


def log_unneeded(args: argparse.Namespace) -> None:
    for flag, (_, reason) in _NOT_NEEDED.items():
        if getattr(args, flag):
            logger.info("%s is not needed: %s", flag, reason)


def _neutral(values: tuple[str, ...], reason: str, text: str) -> str:
    if text not in values:
        raise argparse.ArgumentTypeError(f"only {values[0]} is supported, not {text!r}: {reason}")
    return text

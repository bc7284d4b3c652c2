"""An engine's settings, and the values that it derived from them. Importing this loads no torch."""

from typing import Literal

from msgspec import Struct

from lorakeet.engine.messages import MAX_LOGPROBS

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
"""Raw values are the model's own. Processed ones are after penalties, masks, temperature, top-k and top-p."""


class EngineConfig(Struct, frozen=True, kw_only=True):
    """A field left at None is derived from the model and the machine."""

    model: str
    """A folder with `config.json` and safetensors weights."""
    model_name: str = ""
    """Its repository on the hub, or its bucket or claim. Adapters that declare another base get a warning."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["fp8"] | None = None
    """Quantizes a 16-bit checkpoint as it loads."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    max_model_len: int | None = None
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float = 0.9
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    """The most tokens in one step. Longer prompts are prefilled in chunks."""
    enforce_eager: bool = False
    prefix_cache: bool = True
    kv_cache_bytes: int | None = None
    """For each rank."""
    adapter_device_bytes: int | None = None
    """For each rank."""
    adapter_host_bytes: int | None = None
    """For all ranks together."""
    memory_limit_bytes: int | None = None
    """The host memory that all ranks together may use; None is the machine's."""
    threads: int | None = None
    """Intra-op threads of each rank; None leaves torch's own count."""
    seed: int | None = None
    """Requests with no seed of their own take one from a generator that starts with this."""
    max_logprobs: int = MAX_LOGPROBS
    logprobs_mode: LogprobsMode = "raw_logprobs"
    backend: Literal["auto", "triton", "torch"] = "auto"
    """Triton on CUDA and PyTorch on CPU, unless a test wants Triton's interpreter."""
    share_gpu: bool = False
    """For tests: all ranks share the first GPU. NCCL then talks over loopback sockets."""
    random_weights: bool = False
    """For benchmarks: the folder needs only `config.json`."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    backend: str
    device: str
    dtype: str
    memory_bytes: int
    """The GPU's total memory; on a CPU, the memory limit."""
    weight_bytes: int
    kv_cache_bytes: int
    adapter_device_bytes: int
    """For all ranks together, as adapters' sizes are."""
    adapter_host_bytes: int
    block_size: int
    num_blocks: int
    """Of the largest cache group."""
    max_model_len: int
    vocab_size: int
    threads: int
    tp_size: int = 1
    max_logprobs: int = MAX_LOGPROBS
    logprobs_mode: LogprobsMode = "raw_logprobs"
    pad_token_id: int | None = None
    """Of the model's config. A classification head reads the last token that is not this one."""

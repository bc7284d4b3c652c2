"""The fixed batches of `table` with quantized weights, and Llama 70B's shape in 4 bits on one GPU."""

from pathlib import Path
from typing import Any

from benchmarks.engine.session import Session
from benchmarks.workload import write_model

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}


def run(session: Session) -> None:
    def model(name: str, quantization: dict[str, Any], **changes: int) -> Path:
        return write_model(session.folder / name, "llama-8b", quantization_config=quantization, **changes)

    modes: dict[str, dict[str, Any]] = {
        "FP8 by channel": {"quantization": "fp8"},
        "FP8 by channel, FP8 cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        "FP8 in blocks": {"model": model("fp8-blocks", FP8_BLOCKS)},
        "INT4": {"model": model("int4", AWQ)},
    }
    row = session.table(
        "Quantized",
        "weights",
        "decode ms, batch 1, 1 adapter",
        "decode ms, batch 32, 32 adapters",
        "prefill ms, 16 adapters",
        "output tokens/s, 32 adapters",
    )
    for name, settings in modes.items():
        driver = session.driver(**settings)
        driver.load(adapters := session.adapters(32))
        decodes = [driver.decode_ms(batch, adapters[:batch]) for batch in (1, 32)]
        row(name, *decodes, driver.prefill_ms(adapters[:16]), driver.tokens_per_second(adapters))
    large = model("70b-int4", AWQ, **LLAMA_70B)
    driver = session.driver(large, max_model_len=8192, max_num_seqs=32)
    row("INT4, 70B", driver.decode_ms(1, session.adapters(1, model=large)), None, None, None)

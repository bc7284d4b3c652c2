"""The shapes of Qwen3.5, Gemma 4 and gpt-oss against their floors."""

from typing import Any

from benchmarks.engine import floors
from benchmarks.engine.session import Session
from benchmarks.workload import BASE, PROMPT_TOKENS, Driver, write_model
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

_FULL_GPU = {"gpu_memory_utilization": 0.97, "max_model_len": 2048, "adapter_host_bytes": 2 << 30}
SHAPES: dict[str, tuple[int, dict[str, Any]]] = {
    "qwen3.5-9b": (PROMPT_TOKENS, {}),
    # These two nearly fill 80 GB. Beside 32 adapters, Gemma has room for 32 sequences only if they are short.
    "gemma-4-31b": (
        128,
        _FULL_GPU | {"max_num_seqs": 32, "max_num_batched_tokens": 2048, "adapter_device_bytes": 8 << 30},
    ),
    "qwen3.5-35b-a3b": (PROMPT_TOKENS, _FULL_GPU | {"max_num_seqs": 48, "adapter_device_bytes": 2 << 30}),
    "gpt-oss-20b": (PROMPT_TOKENS, {}),
}
"""Each with the tokens of a prompt, and the engine's settings."""
AS_PUBLISHED = {"gpt-oss-20b": {"quantization_config": {"quant_method": "mxfp4"}}}
"""The others are in bfloat16."""


def run(session: Session) -> None:
    row = session.table("Current models", "shape", "case", "Lorakeet", "beside", "ratio")
    if unknown := set(session.shapes or ()) - set(SHAPES):
        raise SystemExit(f"--shapes has {', '.join(sorted(unknown))}. These are known: {', '.join(SHAPES)}")
    for shape in session.shapes or SHAPES:
        prompt_tokens, settings = SHAPES[shape]
        model = write_model(session.folder / shape, shape, **AS_PUBLISHED.get(shape, {}))
        layout, driver = (
            Layout(read_spec(model)),
            Driver(session.driver(model, **settings).engine, prompt_tokens),
        )
        row(shape, "start-up, s", session.start_seconds, None, None)
        # Recurrent states count twice, since they get at most half of the cache's memory.
        sequence_bytes = floors.cache_bytes(layout, prompt_tokens + 144) + floors.state_bytes(layout)
        if driver.engine.info.kv_cache_bytes < 32 * sequence_bytes:
            raise SystemExit(f"{shape}: this GPU's memory holds no batch of 32, so its time would be false")
        driver.load(adapters := session.adapters(32, model=model))
        for batch in 1, 32:
            for case, used in ("base", BASE), (f"adapters: {batch}", adapters):
                least = floors.decode_ms(
                    layout, batch, batch * (used is adapters), prompt_tokens=prompt_tokens
                )
                ms = driver.decode_ms(batch, used)
                row(shape, f"decode ms, batch {batch}, {case}, beside its floor", ms, least, ms / least)
        ms, least = driver.prefill_ms(BASE), floors.prefill_ms(layout, 16, prompt_tokens=prompt_tokens)
        row(shape, "prefill ms, base, beside its matmul floor", ms, least, ms / least)
        count = 2 * settings.get("max_num_seqs", 256)
        base, rate = driver.tokens_per_second(BASE, count), driver.tokens_per_second(adapters, count)
        row(shape, "output tokens/s, 32 adapters, beside the base's", rate, base, rate / base)
        del driver  # It would keep the engine's memory while the next one starts.

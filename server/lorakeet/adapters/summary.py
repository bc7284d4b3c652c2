"""The report of `lorakeet adapter check`."""

from collections import Counter
from pathlib import Path

import torch

from lorakeet.adapters.embeddings import VocabLayer
from lorakeet.adapters.match import Adapter, read_adapter
from lorakeet.adapters.pack import AdapterPacker
from lorakeet.kernels.packed import UNIT
from lorakeet.models.layout import EMBEDDING, HEAD, Layout
from lorakeet.models.spec import ModelSpec


def check(folder: Path, spec: ModelSpec, dtype: torch.dtype, base_name: str = "") -> dict[str, str]:
    """Reads and packs an adapter as a server would, and raises what a server would.

    Returns the report by label. `skipped` and `warning` have one line for each. Empty ones are left out.
    """
    adapter = read_adapter(folder, layout := Layout(spec), base_name)
    packer = AdapterPacker(adapter, layout, dtype, None)
    size = packer.metadata.units * UNIT
    packer.write([torch.empty(size, dtype=torch.uint8)], torch.get_num_threads())
    ranks = sorted({lora.rank for lora in adapter.loras.values()})
    targets = Counter(name.rpartition(".")[2] for name in adapter.loras)
    memory = f"{size / 2**20:,.2f} MiB in {str(dtype).removeprefix('torch.')}"
    if any(layer.weight for layer in _vocab_layers(adapter).values()):
        memory += ", less any saved embedding that equals the base's"
    report = {
        "rank": " to ".join(map(str, sorted({*ranks[:1], *ranks[-1:]}))) or "none",
        "targets": ", ".join(f"{name} ({count})" for name, count in targets.items()) or "none",
        "features": ", ".join(_features(adapter, spec, packer.metadata.num_labels)) or "plain LoRA",
        "memory": memory,
        "skipped": "\n".join(f"{count} tensors of {kind}" for kind, count in adapter.skipped.items()),
        "warning": "\n".join(adapter.warnings),
    }
    return {label: text for label, text in report.items() if text}


def _vocab_layers(adapter: Adapter) -> dict[str, VocabLayer]:
    vocabulary = adapter.vocabulary
    return {EMBEDDING: vocabulary.embedding, HEAD: vocabulary.head} if vocabulary else {}


def _features(adapter: Adapter, spec: ModelSpec, labels: int) -> list[str]:
    config, vocab_layers = adapter.config, _vocab_layers(adapter)
    added = adapter.vocabulary.size - spec.vocab_size if adapter.vocabulary else 0
    trained = max((len(layer.trainable_tokens) for layer in vocab_layers.values()), default=0)
    present = {
        "a reward head" if labels == 1 else f"a classification head of {labels:,} labels": labels,
        "DoRA": config.use_dora,
        "rsLoRA": config.use_rslora,
        "ranks or alphas by module": config.rank_pattern or config.alpha_pattern,
        "bias": config.lora_bias,
        "experts": any(".experts." in name for name in adapter.modules),
        f"{abs(added):,} {'added' if added > 0 else 'removed'} tokens": added,
        f"{trained:,} trained tokens": trained,
        **{f"saved {name.rpartition('.')[2]}": layer.weight for name, layer in vocab_layers.items()},
        f"{len(adapter.norms)} saved norm tensors": adapter.norms,
        f"{len(adapter.biases)} trained biases": adapter.biases,
    }
    return [feature for feature, is_present in present.items() if is_present]

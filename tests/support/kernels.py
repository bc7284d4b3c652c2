"""Made-up batches, for running the two back ends side by side."""

import dataclasses
import json

import numpy as np
import torch

from lorakeet.engine.tuning.step_bench import random_adapter
from lorakeet.kernels.backend import BackendConfig
from lorakeet.kernels.batch import NO_ADAPTER, Batch, BlockTables, exclusive_cumsum
from lorakeet.kernels.kv_cache import BLOCK_SIZE, CacheSpec, first_visible_block
from lorakeet.kernels.packed import ENTRY, UNIT, units
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def backend_config(
    heads, dtype, window=0, num_modules=1, max_num_seqs=128, state_spec=None, cache_dtype=None
):
    return BackendConfig(
        device=DEVICE,
        dtype=dtype,
        cache_specs=(CacheSpec(heads, cache_dtype or dtype, window),),
        max_num_seqs=max_num_seqs,
        max_model_len=512,
        num_modules=num_modules,
        pool_bytes=64,
        state_spec=state_spec,
    )


def ragged_batch(query_lens, context_lens, adapters=None, lora_ranks=None, window=0):
    """Its blocks are shuffled among twice as many, and those behind the window are left out."""
    query_lens, context_lens = np.array(query_lens, np.int32), np.array(context_lens, np.int32)
    first_blocks = np.array([first_visible_block(position, window) for position in context_lens], np.int32)
    num_blocks = -(-(query_lens + context_lens) // BLOCK_SIZE) - first_blocks
    blocks = np.random.default_rng(0).permutation(2 * num_blocks.sum())[: num_blocks.sum()].astype(np.int32)
    return Batch(
        token_ids=np.zeros(query_lens.sum(), np.int32),
        query_lens=query_lens,
        context_lens=context_lens,
        adapters=np.array(adapters or [NO_ADAPTER] * len(query_lens), np.int32),
        lora_ranks=np.array(lora_ranks or [0] * len(query_lens), np.int32),
        block_tables=(BlockTables(blocks, exclusive_cumsum(num_blocks) - first_blocks),),
    )


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def layout_of(folder, hidden_size, **config):
    """Of one Llama layer with small heads, unless `config` says otherwise."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
    sizes = {"hidden_size": hidden_size, "intermediate_size": 1000 if DEVICE.type == "cuda" else 72}
    fields = {"model_type": "llama", "num_hidden_layers": 1} | heads | sizes
    (folder / "config.json").write_text(json.dumps(fields | config))
    return Layout(read_spec(folder))


def pool_of(layout, ranks, dtype):
    """A pool of random adapters, and each one's address and rank."""
    torch.manual_seed(0)
    packed = [random_adapter(layout, rank, dtype) for rank in ranks]
    places = [(sum(map(len, packed[:n])) // UNIT, rank) for n, rank in enumerate(ranks)]
    return torch.cat(packed).to(DEVICE), places


def with_saved_norms(batch, num_modules, size):
    """The batch with an adapter on every second sequence, and its pool. It has a weight for every norm."""
    table, first = np.zeros(num_modules, ENTRY), units(num_modules * ENTRY.itemsize)
    table["gain"] = first + np.arange(num_modules) * units(4 * size)
    pool = torch.randn((first + num_modules * units(4 * size)) * UNIT // 4).view(torch.uint8)
    pool[: table.nbytes] = torch.from_numpy(table.view(np.uint8))
    adapters = np.arange(len(batch.query_lens), dtype=np.int32) % 2 + NO_ADAPTER
    return dataclasses.replace(batch, adapters=adapters, has_dora_bias_or_norm=True), pool.to(DEVICE)


def assert_close(actual, wanted, tolerance):
    """Each row's error is within `tolerance` of that row's norm, so that no small row hides among large."""
    assert actual.shape == wanted.shape
    errors = (actual.float() - wanted).flatten(1).norm(dim=1) / wanted.float().flatten(1).norm(dim=1)
    assert errors.max() <= tolerance, errors

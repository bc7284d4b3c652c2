"""Plans a batch's decodes and prefills, and launches their kernels."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import DeltaWeights, Partials, StateCache, sum_partials
from lorakeet.kernels.batch import NO_SLOT, Batch, Ints
from lorakeet.kernels.kv_cache import StateSpec
from lorakeet.kernels.triton.adapter_table import RowAdapters
from lorakeet.kernels.triton.delta.chunks import delta_scan, delta_solve
from lorakeet.kernels.triton.delta.conv import delta_conv, delta_norm
from lorakeet.kernels.triton.delta.decode import delta_decode
from lorakeet.kernels.triton.delta.plan import plan_prefills
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.transfer import padded

MAX_HEAD_DIM = 128
"""A larger head's state would not fit in a program's registers."""
_NORM_HEADS = 16


class GatedDelta:
    """For all of a model's recurrent layers."""

    def __init__(self, gpu: Gpu, spec: StateSpec, dtype: torch.dtype) -> None:
        if max(spec.key_dim, spec.value_dim) > MAX_HEAD_DIM:
            raise ModelError(
                f"the model's linear_key_head_dim is {spec.key_dim} and its linear_value_head_dim "
                f"{spec.value_dim}, and the GPU's kernels take at most {MAX_HEAD_DIM}"
            )
        self._gpu, self._spec = gpu, spec
        self._scan_config = gpu.config("delta/scan").for_dtype(dtype.itemsize, "block_m", "block_n")
        self._sizes = {
            "NUM_K_HEADS": spec.num_key_heads,
            "NUM_V_HEADS": spec.num_value_heads,
            "K_DIM": spec.key_dim,
            "V_DIM": spec.value_dim,
            "CHANNELS": spec.conv_channels,
            "ROW_SIZE": spec.conv_channels + spec.num_value_heads * (spec.value_dim + 2),
            "CONV_WIDTH": spec.conv_width,
            "CHUNK": self._scan_config.block_m,
            "BLOCK_K": triton.next_power_of_2(max(spec.key_dim, 16)),
            "BLOCK_V": triton.next_power_of_2(max(spec.value_dim, 16)),
        }

    def plan(self, batch: Batch, graph_size: int | None) -> dict[str, Ints]:
        """The tables that `forward` needs."""
        tables = {}
        if batch.num_decodes:
            slots = batch.state_slots
            targets = np.where(slots.repeats, NO_SLOT, slots.targets)
            decodes = np.stack([slots.sources, targets, batch.context_lens, slots.repeats], 1, dtype=np.int32)
            tables["delta_decodes"] = padded(decodes[: batch.num_decodes], graph_size, NO_SLOT)
        if batch.has_prefill:
            prefills, runs, chunks = plan_prefills(batch, self._sizes["CHUNK"])
            tables |= {"delta_prefills": prefills, "delta_runs": runs, "delta_chunks": chunks}
        return tables

    def forward(
        self,
        projected: Partials,
        weights: DeltaWeights,
        cache: StateCache,
        adapters: RowAdapters,
        tables: dict[str, Tensor],
    ) -> Tensor:
        if "delta_prefills" in tables:  # Its kernels read one partial, and a quantized matmul may give more.
            projected = sum_partials(projected)[None]
        spec, (num_partials, num_rows, _) = self._spec, projected.shape
        out, decodes = (
            projected.new_empty(num_rows, spec.num_value_heads * spec.value_dim),
            tables.get("delta_decodes"),
        )
        common: dict[str, Any] = {
            "projected_ptr": projected,
            "out_ptr": out,
            "norm_weight_ptr": weights.norm.weight,
            "module": weights.norm.module,
            "eps": weights.norm.eps,
            "adapters_ptr": adapters.addresses,
            "pool_ptr": adapters.pool,
        }
        if decodes is not None:
            self._gpu.launch(
                delta_decode,
                len(decodes) * spec.num_value_heads,
                self._gpu.config("delta/decode"),
                decodes_ptr=decodes,
                rings_ptr=cache.conv,
                states_ptr=cache.recurrent,
                conv_weight_ptr=weights.conv,
                decay_rate_ptr=weights.decay_rate,
                dt_bias_ptr=weights.dt_bias,
                num_rows=num_rows,
                NUM_PARTIALS=num_partials,
                **common,
                **self._sizes_for(delta_decode),
            )
        if "delta_prefills" in tables:
            self._prefill(projected, weights, cache, tables, out)
            first_row = 0 if decodes is None else len(decodes)
            self._gpu.launch(
                delta_norm,
                (num_rows - first_row) * triton.cdiv(spec.num_value_heads, _NORM_HEADS),
                config=None,
                first_row=first_row,
                BLOCK_HEADS=_NORM_HEADS,
                **common,
                **self._sizes_for(delta_norm),
            )
        return out

    def _prefill(
        self,
        projected: Partials,
        weights: DeltaWeights,
        cache: StateCache,
        tables: dict[str, Tensor],
        out: Tensor,
    ) -> None:
        """Leaves the prefills' rows of `out` as they are before the gated norm."""
        gpu, spec, config, chunks = self._gpu, self._spec, self._scan_config, tables["delta_chunks"]
        qkv = out.new_empty(len(out), spec.conv_channels)
        matrices = out.new_empty(len(out), spec.num_value_heads, 2, config.block_m)
        decays = out.new_empty(len(chunks), spec.num_value_heads, config.block_m, dtype=torch.float32)
        gpu.launch(
            delta_conv,
            len(chunks) * (2 * spec.num_key_heads + spec.num_value_heads),
            gpu.config("delta/conv"),
            chunks_ptr=chunks,
            projected_ptr=projected,
            rings_ptr=cache.conv,
            weight_ptr=weights.conv,
            qkv_ptr=qkv,
            **self._sizes_for(delta_conv),
        )
        common = {"projected_ptr": projected, "qkv_ptr": qkv, "matrices_ptr": matrices, "decays_ptr": decays}
        gpu.launch(
            delta_solve,
            len(chunks) * spec.num_value_heads,
            gpu.config("delta/solve"),
            chunks_ptr=chunks,
            decay_rate_ptr=weights.decay_rate,
            dt_bias_ptr=weights.dt_bias,
            **common,
            **self._sizes_for(delta_solve),
        )
        block_v = min(config.block_n, self._sizes["BLOCK_V"])
        programs_per_prefill = spec.num_value_heads * triton.cdiv(spec.value_dim, block_v)
        gpu.launch(
            delta_scan,
            len(tables["delta_prefills"]) * programs_per_prefill,
            config,
            prefills_ptr=tables["delta_prefills"],
            runs_ptr=tables["delta_runs"],
            rings_ptr=cache.conv,
            states_ptr=cache.recurrent,
            out_ptr=out,
            BLOCK_CHANNELS=triton.next_power_of_2(triton.cdiv(spec.conv_channels, programs_per_prefill)),
            NUM_STAGES=config.num_stages,
            **common,
            **self._sizes_for(delta_scan) | {"BLOCK_V": block_v},
        )

    def _sizes_for(self, kernel: Any) -> dict[str, Any]:
        return {name: size for name, size in self._sizes.items() if name in kernel.arg_names}

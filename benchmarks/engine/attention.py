"""The attention kernels alone, against their floors, cuDNN and the PyTorch back end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.engine.floors import BYTES_PER_SECOND, FLOPS
from benchmarks.engine.session import Session
from lorakeet.engine.tuning.step_bench import replay_ms
from lorakeet.kernels.backend import BackendConfig
from lorakeet.kernels.batch import NO_ADAPTER, Batch, BlockTables, exclusive_cumsum
from lorakeet.kernels.kv_cache import BLOCK_SIZE, AttentionHeads, CacheSpec
from lorakeet.kernels.pytorch.attention import PagedAttention
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu

LLAMA = AttentionHeads(32, 8, 128, 128**-0.5)
GEMMA_4 = AttentionHeads(32, 4, 512, 512**-0.5)
MLA = AttentionHeads(16, 1, 576, 0.1, latent_dim=512)
_COLD_BYTES = 256 << 20
"""Small cases are run on this much different memory in turn, so that none is found in L2."""
_LARGE_BYTES = 2 << 30


def run(session: Session) -> None:
    session.stop()
    row = session.table("Decode attention", "batch", "context", "MB", "µs", "of bandwidth", "PyTorch µs")
    for batch in 1, 8, 32, 256:
        chat_lens = np.random.default_rng(0).lognormal(6.6, 0.9, batch).clip(16, 8000).astype(int) + 100
        contexts = {str(length): [length] * batch for length in (512, 2048, 8192, 32768)}
        for context, seq_lens in (
            contexts | ({"as in chat": chat_lens.tolist()} if batch > 1 else {})
        ).items():
            case = Case.of(LLAMA, seq_lens, decode=True)
            us, pytorch_us = case.triton_us(), case.pytorch_us() if case.cache_bytes < _LARGE_BYTES else None
            row(batch, context, case.cache_bytes / 1e6, us, case.share_of_bandwidth(us), pytorch_us)
    row = session.table("Prefill attention", "prompts", "tokens", "µs", "of peak FLOPs", "cuDNN µs")
    for batch, length in (16, 512), (4, 2048), (1, 8192), (1, 32768):
        us = Case.of(LLAMA, [length] * batch, decode=False).triton_us()
        share = 2 * batch * length**2 * LLAMA.num_heads * LLAMA.head_dim / us * 1e6 / FLOPS
        row(batch, length, us, f"{share:.0%}", _cudnn_us(batch, length))
    row = session.table("Head sizes, µs", "size", "decode, 32 x 2,048", "of bandwidth", "prefill, 4 x 2,048")
    for heads in [
        *(AttentionHeads(32, 8, size, size**-0.5) for size in (64, 80, 96, 128, 256)),
        GEMMA_4,
        MLA,
    ]:
        decode, prefill = Case.of(heads, [2048] * 32, decode=True), Case.of(heads, [2048] * 4, decode=False)
        row(heads.head_dim, us := decode.triton_us(), decode.share_of_bandwidth(us), prefill.triton_us())


def _cudnn_us(batch: int, length: int) -> float:
    """On contiguous keys and values, which a paged cache does not have."""
    q, k, v = (
        torch.randn(batch, length, heads, LLAMA.head_dim, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for heads in (LLAMA.num_heads, LLAMA.num_kv_heads, LLAMA.num_kv_heads)
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return (
            replay_ms(lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), 3) * 1e3
        )


@dataclass(frozen=True)
class Case:
    """One layer's attention for a batch whose blocks are shuffled."""

    spec: CacheSpec
    batch: Batch
    queries: torch.Tensor
    caches: torch.Tensor

    @classmethod
    def of(cls, heads: AttentionHeads, lengths: list[int], *, decode: bool) -> "Case":
        spec, seq_lens = CacheSpec(heads, torch.bfloat16), np.array(lengths, np.int32)
        query_lens, num_blocks = np.ones_like(seq_lens) if decode else seq_lens, -(-seq_lens // BLOCK_SIZE)
        blocks = np.random.default_rng(0).permutation(num_blocks.sum()).astype(np.int32)
        batch = Batch(
            token_ids=np.zeros(query_lens.sum(), np.int32),
            query_lens=query_lens,
            context_lens=seq_lens - query_lens,
            adapters=np.full_like(seq_lens, NO_ADAPTER),
            lora_ranks=np.zeros_like(seq_lens),
            block_tables=(BlockTables(blocks, exclusive_cumsum(num_blocks)),),
        )
        copies = -(-_COLD_BYTES // (len(blocks) * spec.block_bytes)) if decode else 1
        caches = torch.randn(copies, *spec.shape(len(blocks)), dtype=spec.dtype, device="cuda")
        return cls(
            spec,
            batch,
            caches.new_empty(len(batch.token_ids), heads.num_heads, heads.head_dim).normal_(),
            caches,
        )

    @property
    def cache_bytes(self) -> int:
        return self.caches[0].nbytes

    def share_of_bandwidth(self, us: float) -> str:
        return f"{self.cache_bytes / us * 1e6 / BYTES_PER_SECOND:.0%}"

    def triton(self, gpu: Gpu | None = None) -> Callable[[torch.Tensor], torch.Tensor]:
        heads = self.spec.heads
        config = BackendConfig(
            device=self.caches.device,
            dtype=self.spec.dtype,
            cache_specs=(self.spec,),
            max_num_seqs=len(self.batch.seq_lens),
            max_model_len=int(self.batch.seq_lens.max()),
            num_modules=1,
            pool_bytes=64,
        )
        ops = TritonBackend(config, gpu).prepare(self.batch)
        q, q_rope = (part.contiguous() for part in self.queries.tensor_split([heads.v_head_dim], dim=2))
        return lambda cache: ops.attention_groups[0].forward(
            q, q_rope if heads.latent_dim else None, cache, ops.tables
        )

    def triton_us(self, gpu: Gpu | None = None) -> float:
        return self._microseconds(self.triton(gpu))

    def pytorch_us(self) -> float:
        attention = PagedAttention(self.batch, 0, self.spec, self.caches.device)
        return self._microseconds(lambda cache: attention.forward(self.queries, cache))

    def _microseconds(self, attend: Callable[[torch.Tensor], object]) -> float:
        caches = [*self.caches] * (1 if self.batch.has_prefill or self.cache_bytes >= _LARGE_BYTES else 4)
        return replay_ms(lambda: [attend(cache) for cache in caches], 3) * 1e3 / len(caches)

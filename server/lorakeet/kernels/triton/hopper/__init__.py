"""Paged prefill attention for Hopper, with the schedule of FlashAttention-3.

It is written in Gluon, Triton's lower-level language, because Triton's compiler cannot overlap the softmax
with the matmuls, nor fill one tile from several blocks by TMA. Each SM runs one persistent program, whose
warps are specialized. One producer loads keys and values by TMA, block by block, and another loads queries.
Two consumer warpgroups take 64 packed query rows each, and compute one tile's softmax while the tensor cores
multiply the previous tile's probabilities by its values.
"""

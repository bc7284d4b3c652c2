"""Gated DeltaNet, as `ForwardOps.gated_delta` defines it.

Decode is bound by reading and writing the states, and is one kernel (`decode`). Prefill takes a prompt in
chunks of rows, so that its work is matmuls: `conv` convolves, `solve` computes what a chunk needs of itself
alone, and `scan` carries the state from chunk to chunk. `launch` plans a batch and launches them.

A row of `projected` is [q | k | v | z | b | a]. The convolution's channels are its q, k and v. Their last
inputs lie in a ring, by position modulo CONV_WIDTH, so that a decode overwrites no input that the program of
another value head has yet to read.
"""

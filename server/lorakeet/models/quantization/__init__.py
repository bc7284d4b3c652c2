"""Quantized checkpoints, from their config to the layouts of `kernels.quantized`.

`config` reads which `Scheme` each module has, and refuses the others. `formats` reads a module's tensors as a
`StoredMatrix`, which is the same for all formats. `repack` cuts a rank's shards from those, and merges them.
"""

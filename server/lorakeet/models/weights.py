"""Sources of a base model's weights: a checkpoint on disk, or random values for benchmarks."""

import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import ModelError
from lorakeet.models.families import canonical_name
from lorakeet.models.layout import EMBEDDING, HEAD
from lorakeet.models.quantization.formats import FLOATS, StoredMatrix, random_matrix, read_matrix
from lorakeet.models.quantization.schemes import Quantization
from lorakeet.models.spec import ModelSpec
from lorakeet.models.tensor_file import StoredTensor, TensorFile, TensorFileError

_NEVER_READ = ("inv_freq", "v_head")
"""Words in the names of tensors that any checkpoint may hold: RoPE's frequencies, and TRL's value head."""
_UNUSED_SCALES = re.compile(r".*[._](input|output|activation|q|k|v|kv|prob)_scale")
"""A quantized checkpoint's calibration of its activations and its KV cache. Ours are scaled as they come."""
_UNUSED_IF_ZERO = (".bias", "_zero_point")
"""Quantizers save these for modules that have none."""
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:_(bias|blocks|scales|scale_inv))?")
_PARAMETER = re.compile(r"\.(weight\..*|\w+)$")
_READ_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    RuntimeError,
    SafetensorError,
    TensorFileError,
    pickle.UnpicklingError,
)


def slice_tensor(values: Tensor, *shard: range) -> Tensor:
    return values[tuple(slice(part.start, part.stop) for part in shard)]


class Weights(Protocol):
    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """Some rows of a tensor, in host memory. Safe to call while the server runs."""

    def read(self, name: str, shape: tuple[int, ...], shard: tuple[range, ...], into: Tensor) -> None:
        """Copies one shard of a tensor into `into`. For startup only. The full tensor must have `shape`."""

    def quantized(
        self, module: str, shape: tuple[int, int], quantization: Quantization
    ) -> StoredMatrix | None:
        """None if this linear module is not quantized: `read` then has its weight. For startup only."""

    def check_all_read(self) -> None:
        """Refuses weights that hold a tensor which the model did not ask for: it would answer without it."""


class Checkpoint:
    """`read` goes through mapped files, so that a rank reads only the pages of its own shard.

    `read_rows` does not, since by then a file may have been overwritten: see `tensor_file`.
    """

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        try:
            files = [TensorFile(path, keep_open=True) for path in _weight_files(folder)]
            self._stored: dict[str, tuple[TensorFile, StoredTensor]] = {
                canonical_name(key): (file, stored) for file in files for key, stored in file.index().items()
            }
            self._tensors = {
                name: values
                for file in files
                for key, saved in _mmap_tensors(file.path).items()
                for name, values in _split_fused_experts(canonical_name(key), saved, spec)
            }
        except _READ_ERRORS as error:
            raise ModelError(f"the model's weights cannot be read: {error}") from error
        if not spec.tie_word_embeddings and f"{HEAD}.weight" not in self._tensors:
            raise ModelError(
                f"the model's weights have no {HEAD}.weight. If it is tied to the embedding, set "
                "tie_word_embeddings to true in config.json, and in its text_config if it has one"
            )
        head = self._tensors.get(f"{HEAD}.weight") if spec.tie_word_embeddings else None
        if head is not None and not torch.equal(head, self._tensors.setdefault(f"{EMBEDDING}.weight", head)):
            raise ModelError(
                f"the model's {HEAD} differs from its embedding, but its config.json ties the two. "
                "Set tie_word_embeddings to false there"
            )
        self._is_quantized = spec.quantization is not None and spec.quantization.method != "on load"
        skipped = {*_NEVER_READ, *spec.family.non_text_modules}
        self._unread = {
            name
            for name in self._tensors
            if skipped.isdisjoint(name.split(".")) and _PARAMETER.sub("", name) not in spec.idle_modules
        }
        if head is not None:
            self._stored.setdefault(f"{EMBEDDING}.weight", self._stored[f"{HEAD}.weight"])
            self._unread.remove(f"{HEAD}.weight")

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        file, stored = self._stored[name]
        try:
            return file.read(stored.rows(rows))
        except TensorFileError as error:
            raise ModelError(f"the model's {error}. Restart the server to load the model anew") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, shape: tuple[int, ...] | None, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the model's weights have no {name}, which its config.json calls for")
        if tensor.dtype not in dtypes:
            wanted = "an unquantized tensor" if dtypes == FLOATS else dtypes[0]
            raise ModelError(f"the model's {name} is {tensor.dtype}, but its config.json calls for {wanted}")
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"the model's {name} is {list(tensor.shape)}, but its config.json calls for {list(shape)}"
            )
        self._unread.discard(name)
        return tensor

    def read(self, name: str, shape: tuple[int, ...], shard: tuple[range, ...], into: Tensor) -> None:
        into.copy_(slice_tensor(self.take(name, shape, FLOATS), *shard))

    def quantized(
        self, module: str, shape: tuple[int, int], quantization: Quantization
    ) -> StoredMatrix | None:
        if _is_unquantized(module, self._tensors) or not (scheme := quantization.scheme_of(module)):
            return None
        return read_matrix(self, module, shape, quantization.method, scheme)

    def _is_unused(self, name: str) -> bool:
        if _UNUSED_SCALES.fullmatch(name):
            if not self._tensors[name].float().isfinite().all():
                raise ModelError(f"the model's {name} holds NaN or infinity")
            return True
        return name.endswith(_UNUSED_IF_ZERO) and not self._tensors[name].float().any()

    def check_all_read(self) -> None:
        if self._is_quantized:
            self._unread = {name for name in self._unread if not self._is_unused(name)}
        if self._unread:
            others = f" and {len(self._unread) - 1} more tensors" if len(self._unread) > 1 else ""
            raise ModelError(
                f"the model's weights hold {min(self._unread)}{others}, which its config.json has no use "
                "for. Correct the config, or remove what the model does not need"
            )


def _is_unquantized(module: str, tensors: dict[str, Tensor]) -> bool:
    """bitsandbytes may pass its bytes off as floats."""
    weight = tensors.get(f"{module}.weight")
    return weight is not None and weight.dtype in FLOATS and f"{module}.weight.absmax" not in tensors


def unquantized_modules(folder: Path, spec: ModelSpec) -> set[str] | None:
    """From the files' headers. None if they cannot be read, as before they have been fetched."""
    try:
        indexes = [TensorFile(path).index() for path in _weight_files(folder)]
        tensors = {
            name: values
            for index in indexes
            for key, stored in index.items()
            for name, values in _split_fused_experts(
                canonical_name(key), torch.empty(stored.shape, dtype=stored.dtype, device="meta"), spec
            )
        }
    except _READ_ERRORS:
        return None
    modules = (name.removesuffix(".weight") for name in tensors)
    return {module for module in modules if _is_unquantized(module, tensors)}


def _weight_files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
    raise FileNotFoundError("there is no model.safetensors or pytorch_model.bin, nor an index of either")


def _mmap_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".bin":
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    file = safe_open(path, "pt")
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _split_fused_experts(name: str, values: Tensor, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Splits fused experts (`experts.gate_up_proj`, `experts.down_proj`) into one module per expert."""
    if not (found := _FUSED_EXPERTS.fullmatch(name)) or values.ndim < 2:
        yield name, values
        return
    roles, parameter = found[2].split("_"), found[3] or "weight"
    if parameter == "scale_inv":
        parameter, schemes = "weight_scale_inv", spec.quantization.schemes if spec.quantization else []
        width = spec.experts.width if spec.experts else 0
        if len(roles) > 1 and any(width % (scheme.rows_per_scale or 1) for scheme in schemes):
            raise ValueError(f"a block of {name} spans the gate and the up projection")
    for index, expert in enumerate(values):
        if len(expert) == 1 and parameter == "weight_scale_inv":
            parts = [expert] * len(roles)
        elif spec.family.interleaved_experts:
            by_output = expert if parameter in ("blocks", "scales") else expert.t()
            parts = [by_output[first :: len(roles)] for first in range(len(roles))]
        else:
            parts = list(expert.chunk(len(roles)))
        for role, part in zip(roles, parts, strict=True):
            yield f"{found[1]}.{index}.{role}_proj.{parameter}", part


class RandomWeights:
    """For benchmarks. Scaled so that activations stay of order one, as in a trained model."""

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        self.read(name, shape, (), values := torch.empty(len(rows), *shape[1:]))
        return values

    def read(self, name: str, shape: tuple[int, ...], shard: tuple[range, ...], into: Tensor) -> None:
        if len(shape) == 1:
            into.normal_(0 if name.endswith("bias") else 1, 0.1)
        else:
            into.normal_(0, shape[-1] ** -0.5)

    def quantized(
        self, module: str, shape: tuple[int, int], quantization: Quantization
    ) -> StoredMatrix | None:
        scheme = quantization.declared_scheme_of(module)
        return random_matrix(shape, scheme) if scheme else None

    def check_all_read(self) -> None:
        pass

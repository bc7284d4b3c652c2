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
from lorakeet.models.families import Family, canonical_name
from lorakeet.models.layout import EMBEDDING, HEAD
from lorakeet.models.spec import ModelSpec
from lorakeet.models.tensor_file import StoredTensor, TensorFile, TensorFileError

_NEVER_READ = ("inv_freq", "v_head")
"""Words in the names of tensors that any checkpoint may hold: RoPE's frequencies, and TRL's value head."""
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def slice_tensor(values: Tensor, *shard: range) -> Tensor:
    return values[tuple(slice(part.start, part.stop) for part in shard)]


class Weights(Protocol):
    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """Some rows of a tensor, in host memory. Safe to call while the server runs."""

    def read(self, name: str, shape: tuple[int, ...], shard: tuple[range, ...], into: Tensor) -> None:
        """Copies one shard of a tensor into `into`. For startup only. The full tensor must have `shape`."""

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
                for name, values in _split_fused_experts(canonical_name(key), saved, spec.family)
            }
        except (
            OSError,
            ValueError,
            KeyError,
            RuntimeError,
            SafetensorError,
            TensorFileError,
            pickle.UnpicklingError,
        ) as error:
            raise ModelError(f"the model's weights cannot be read: {error}") from error
        head = self._tensors.get(f"{HEAD}.weight") if spec.tie_word_embeddings else None
        if head is not None and not torch.equal(head, self._tensors.setdefault(f"{EMBEDDING}.weight", head)):
            raise ModelError(
                f"the model's {HEAD} differs from its embedding, but its config.json ties the two. "
                "Set tie_word_embeddings to false there"
            )
        skipped = {*_NEVER_READ, *spec.family.non_text_modules}
        self._unread = {
            name
            for name in self._tensors
            if skipped.isdisjoint(name.split(".")) and name.rpartition(".")[0] not in spec.idle_modules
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

    def _mapped(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the model's weights have no {name}, which its config.json calls for")
        if not (tensor.is_floating_point() and tensor.element_size() > 1):
            raise ModelError(f"the model's {name} is {tensor.dtype}. Quantized models are not supported")
        if tensor.shape != shape:
            raise ModelError(
                f"the model's {name} is {list(tensor.shape)}, but its config.json calls for {list(shape)}"
            )
        return tensor

    def read(self, name: str, shape: tuple[int, ...], shard: tuple[range, ...], into: Tensor) -> None:
        into.copy_(slice_tensor(self._mapped(name, shape), *shard))
        self._unread.discard(name)

    def check_all_read(self) -> None:
        if self._unread:
            others = f" and {len(self._unread) - 1} more tensors" if len(self._unread) > 1 else ""
            raise ModelError(
                f"the model's weights hold {min(self._unread)}{others}, which its config.json has no use "
                "for. Correct the config, or remove what the model does not need"
            )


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


def _split_fused_experts(name: str, values: Tensor, family: Family) -> Iterator[tuple[str, Tensor]]:
    """Splits fused experts (`experts.gate_up_proj`, `experts.down_proj`) into one module per expert."""
    if not (found := _FUSED_EXPERTS.fullmatch(name)) or values.ndim < 2:
        yield name, values
        return
    roles, parameter = found[2].split("_"), "bias" if found[3] else "weight"
    for index, expert in enumerate(values):
        if family.interleaved_experts:
            parts = [expert.t()[first :: len(roles)] for first in range(len(roles))]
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

    def check_all_read(self) -> None:
        pass

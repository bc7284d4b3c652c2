"""`AdapterMemory`: files that change or go away under it, and the device of its threads."""

import contextlib
import gc
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lorakeet.adapters.allocator import Extent
from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.store import AdapterMemory
from lorakeet.common.errors import AdapterError
from lorakeet.engine.messages import Load, Loaded
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import edited, pickled
from tests.support.engine import drain, generate, mixed, ref, running

SAVED_EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}
OVERWRITES = {
    "truncated": lambda file: file.write_bytes(b""),
    "same size": lambda file: file.write_bytes(file.read_bytes()[:-4000] + bytes(4000)),
}


def memory_for(model, pool=None):
    pool = torch.empty(1 << 20, dtype=torch.uint8) if pool is None else pool
    return contextlib.closing(AdapterMemory(Layout(read_spec(model)), torch.float32, pool, 1 << 20))


def copy_model(model, folder, name):
    shutil.copytree(model, folder)
    if name.endswith(".bin"):
        torch.save(load_file(model / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_an_overwritten_base_fails_only_the_adapter_that_needs_it(tiny_model, tmp_path, name, overwrite):
    model = copy_model(tiny_model, tmp_path / "model", name)
    before, after = (tiny.save_adapter(tmp_path / own, tiny_model, **SAVED_EMBEDDING) for own in "ab")
    plain = tiny.save_adapter(tmp_path / "plain", tiny_model, use_dora=True)
    with running(model) as engine:
        answers = generate(engine, mixed([before]))
        OVERWRITES[overwrite](model / name)
        refused, *others = generate(engine, mixed([after, before, plain, None]))
    assert f"the model's {name} was modified after the server opened it" in refused.failure.message
    assert "Error(" not in refused.failure.message
    tiny.assert_matches(answers + others, tiny_model)


def test_a_deleted_base_still_serves_adapters_that_read_it(tiny_model, tmp_path):
    model = copy_model(tiny_model, tmp_path / "model", "model.safetensors")
    adapter = tiny.save_adapter(tmp_path / "adapter", tiny_model, **SAVED_EMBEDDING)
    with running(model) as engine:
        (model / "model.safetensors").unlink()
        tiny.assert_matches(generate(engine, mixed([adapter])), tiny_model)


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    """Its rank is unaligned and it has DoRA, so that its tensors are not only copied."""
    return tiny.save_adapter(tmp_path_factory.mktemp("dora"), tiny_model, rank=5, **SAVED_EMBEDDING)


@pytest.mark.parametrize("edits", [[], [pickled()]], ids=["safetensors", "bin"])
@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_an_adapter_overwritten_while_it_loads_is_refused(tiny_model, adapter, tmp_path, edits, overwrite):
    folder = edited(adapter, tmp_path / "adapter", *edits)
    with memory_for(tiny_model) as memory:
        units = memory.inspect(str(folder)).result().units
        OVERWRITES[overwrite](next(folder.glob("adapter_model.*")))
        with pytest.raises(AdapterError, match="was modified after the server opened it"):
            memory.pack(str(folder), [Extent(0, units)]).result()


def test_an_adapter_replaced_by_one_of_another_size_is_not_packed_into_the_old_room(
    tiny_model, adapter, tmp_path
):
    folder = str(edited(adapter, tmp_path / "adapter"))
    with memory_for(tiny_model) as memory:
        extents = [Extent(0, memory.inspect(folder).result().units)]
        memory.pack(folder, extents).result()
        tiny.save_adapter(folder, tiny_model, rank=2)
        with pytest.raises(AdapterError, match="were modified"):
            memory.pack(folder, extents).result()


@pytest.mark.parametrize("edits", [[], [pickled()]], ids=["safetensors", "bin"])
@pytest.mark.parametrize("budget", [8 << 20, 4096], ids=["loaded", "too large"])
def test_no_file_of_an_adapter_stays_open_or_mapped(tiny_model, adapter, tmp_path, edits, budget):
    folder = edited(adapter, tmp_path / "adapter", *edits)
    with running(tiny_model, adapter_host_bytes=budget) as engine, contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        engine.send(Load(0, ref(folder)))
        assert any(isinstance(event, Loaded) for event in drain(engine)) == (budget > 4096)
        held = [file.path for file in psutil.Process().open_files()]
        assert str(folder) not in "\n".join(held) + Path("/proc/self/maps").read_text()


def test_each_thread_sets_its_device_before_any_other_cuda_call(tiny_model, adapter, monkeypatch):
    """A real test would need a second GPU, so `torch.cuda` is a recorder."""
    device, first_calls = torch.device("cuda", 3), {}

    def record(name):
        def call(*arguments, **_):
            first_calls.setdefault(threading.current_thread().name.partition("_")[0], (name, *arguments))
            return mock.MagicMock()

        return call

    for name in "set_device", "stream", "Stream", "Event", "current_stream", "cudart", "check_error":
        monkeypatch.setattr(torch.cuda, name, record(name))
    pool = mock.MagicMock(is_cuda=True, device=device)
    pool.__getitem__.return_value = torch.empty(64, dtype=torch.uint8)
    with memory_for(tiny_model, pool) as memory:
        memory.pinned.result()
        memory.inspect(str(adapter)).result()
        memory.upload([Extent(0, 1)], Extent(0, 1)).result()
    base = BaseModelView(None, {0: SimpleNamespace(bias=None)}, SimpleNamespace(device=device))
    (writer := threading.Thread(target=base.bias, args=[SimpleNamespace(entry=0)], name="fill")).start()
    writer.join()
    del first_calls[threading.current_thread().name]
    assert first_calls == dict.fromkeys(["pin", "pack", "upload", "fill"], ("set_device", device))

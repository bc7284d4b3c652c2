import asyncio
import os
import shutil
from types import SimpleNamespace

import pytest
from blake3 import blake3

from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.storage import listing
from lorakeet.storage.credentials import read_credentials
from lorakeet.storage.errors import DiskFullError, RevisionLostError, SourceDeniedError
from lorakeet.storage.model import open_model
from lorakeet.storage.paths import StoragePaths
from tests.support.files import LFS_POINTER, adapter_bytes, read, write

pytestmark = pytest.mark.anyio

SHARD = "model-00001-of-00002.safetensors"
TEXTS = {"config.json": b"{}", "tokenizer.json": b"t", "model.safetensors.index.json": b"i"}
WEIGHTS = {SHARD: b"1" * 100, "model-00002-of-00002.safetensors": b"2" * 50}
UNWANTED = {"consolidated.safetensors": b"c", "pytorch_model.bin": b"p", "modeling.py": b"m"}
MODEL = TEXTS | WEIGHTS | UNWANTED
OTHER = MODEL | {SHARD: b"9" * 100}


async def fetched(source, credentials, cache, pin=None):
    model = await open_model(source, StoragePaths(cache), credentials, pin)
    await model.fetch_weights()
    return await model.pin(), {name: data for name, data in read(model.folder).items() if name in MODEL}


@pytest.mark.parametrize("kind", ["hub", "alice", "azure", "registry"])
async def test_the_config_comes_first_and_only_one_copy_of_the_weights_after(publish, storage_paths, kind):
    source, credentials = publish(kind, MODEL)
    model = await open_model(source, storage_paths, credentials)
    assert (read(model.folder).keys() & MODEL.keys(), model.has_weights) == (TEXTS.keys(), False)
    assert (await fetched(source, credentials, storage_paths.cache_dir))[1] == TEXTS | WEIGHTS
    assert model.has_weights


@pytest.mark.parametrize("kind", ["hub", "alice"])
async def test_a_model_without_safetensors_is_fetched_as_pytorch_saved_it(publish, storage_paths, kind):
    names = ["config.json", "pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"]
    source, credentials = publish(kind, dict.fromkeys([*names, "training_args.bin"], b"x"))
    model = await open_model(source, storage_paths, credentials)
    await model.fetch_weights()
    assert read(model.folder).keys() & {*names, "training_args.bin"} == set(names)


@pytest.mark.parametrize(
    ("kind", "cache"), [("hub", "new"), ("registry", "new"), ("versioned", "new"), ("alice", "first")]
)
async def test_a_pin_outlives_an_overwrite_by_history_or_by_the_cache(publish, tmp_path, kind, cache):
    first = await fetched(*publish(kind, MODEL), tmp_path / "first")
    assert await fetched(*publish(kind, OTHER), tmp_path / cache, first[0]) == first
    assert (await fetched(*publish(kind, OTHER), tmp_path / cache))[0].revision != first[0].revision


@pytest.mark.parametrize("kind", ["folder", "alice"])
async def test_an_overwritten_model_with_no_history_or_cache_is_reported_as_lost(publish, tmp_path, kind):
    pin, _ = await fetched(*publish(kind, MODEL), tmp_path / "first")
    source = publish(kind, OTHER)
    os.utime(tmp_path / "model" / SHARD, (0, 0))
    with pytest.raises(RevisionLostError, match="no longer holds the model"):
        await fetched(*source, tmp_path / "new", pin)


async def test_a_folder_that_was_only_touched_keeps_its_pin(publish, tmp_path):
    source = publish("folder", MODEL)
    pin, _ = await fetched(*source, tmp_path)
    os.utime(tmp_path / "model" / SHARD, (0, 0))
    assert (await fetched(*source, tmp_path, pin))[0] == pin


async def test_pods_may_fill_one_cache_at_once(publish, storage_paths):
    source = publish("alice", MODEL)
    results = await asyncio.gather(*(fetched(*source, storage_paths.cache_dir) for _ in range(3)))
    assert {pin.revision for pin, _ in results} == {results[0][0].revision}
    assert [files for _, files in results] == [TEXTS | WEIGHTS] * 3


async def test_a_cached_model_starts_while_the_hub_is_down(publish, hub, storage_paths):
    source = publish("hub", MODEL)
    first = await fetched(*source, storage_paths.cache_dir)
    await hub.__aexit__()
    assert await fetched(*source, storage_paths.cache_dir) == first


async def test_a_gated_model_is_reported_before_its_weights(publish, hub, storage_paths):
    source, credentials = publish("hub", MODEL)
    hub.token, hub.gated = "hf_right", True
    with pytest.raises(SourceDeniedError, match="is gated"):
        await open_model(source, storage_paths, credentials)
    assert hub.downloads == []


@pytest.mark.parametrize("kind", ["hub", "alice"])
async def test_weights_that_do_not_fit_are_not_begun(publish, storage_paths, monkeypatch, kind):
    source, credentials = publish(kind, MODEL)
    model = await open_model(source, storage_paths, credentials)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=149))
    with pytest.raises(DiskFullError, match="needs 150 bytes"):
        await model.fetch_weights()


@pytest.mark.parametrize("kind", ["folder", "hub"])
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"adapter_config.json": b""}, "is an adapter"),
        (adapter_bytes() | {"config.json": b""}, "is an adapter"),
        (MODEL | {SHARD: LFS_POINTER}, f"{SHARD} in .* is a Git LFS pointer"),
        ({"model.gguf": b""}, "no config.json, only model.gguf"),
        ({"config.json": b"", "consolidated.safetensors": b""}, "neither model.safetensors nor"),
    ],
)
async def test_what_is_no_model_says_why(publish, tmp_path, kind, files, words):
    with pytest.raises(LorakeetError, match=words):
        await fetched(*publish(kind, files), tmp_path)


def test_a_mounted_secret_gives_its_known_keys(tmp_path):
    write(tmp_path, {"HF_TOKEN": b"\xef\xbb\xbfhf_x", "other": b"y", "..data/HF_TOKEN": b"z"})
    assert read_credentials(tmp_path) == {"HF_TOKEN": "hf_x"}
    assert read_credentials(tmp_path / "absent") == read_credentials(None) == {}


EXTRAS = {"chat_template.json": b"c", "additional_chat_templates/tool_use.jinja": b"t"}
KINDS = ["folder", "hub", "alice", "versioned", "azure", "registry"]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_models_named_templates_are_fetched_and_do_not_change_its_pin(publish, tmp_path, kind):
    source, credentials = publish(kind, MODEL | EXTRAS)
    pin, _ = await fetched(source, credentials, tmp_path / "first")
    model = await open_model(source, StoragePaths(tmp_path / "second"), credentials, pin)
    assert EXTRAS.items() <= read(model.folder).items()
    if kind != "hub":  # whose revision is that of its commit
        digests = {name: blake3(data).hexdigest() for name, data in (TEXTS | WEIGHTS).items()}
        assert pin.revision == listing.revision(digests)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_adapters_named_templates_are_part_of_its_revision(publish, store, kind):
    files = adapter_bytes() | EXTRAS | {"tokenizer.json": b"t"}
    source, credentials = publish(
        kind, files | {"vocab.txt": b"v", "additional_chat_templates/rag.jinja": b"r"}
    )
    pin = await store.fetch(source, credentials)
    await store.disk.remove(pin.revision)
    await store.restore(source, credentials, pin, [])
    assert read(store.disk.folder(pin.revision)) == files
    assert pin.revision == listing.revision({name: blake3(data).hexdigest() for name, data in files.items()})


@pytest.mark.parametrize("kind", KINDS)
async def test_an_adapter_pinned_before_extra_files_were_fetched_still_resolves(
    publish, store, monkeypatch, kind
):
    source, credentials = publish(kind, adapter_bytes() | EXTRAS)
    with monkeypatch.context() as first_release:
        first_release.setattr(listing, "extra_files", lambda _: [])
        pin = await store.fetch(source, credentials)
    await store.disk.remove(pin.revision)
    assert not await store.source_changed(source, credentials, pin)
    await store.restore(source, credentials, pin, [])
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("subfolder", ["final", "global_step_20/actor/lora_adapter"])
async def test_an_adapter_in_a_subfolder_is_refused_with_the_source_to_name(publish, store, kind, subfolder):
    files = {f"{subfolder}/{name}": data for name, data in adapter_bytes().items()}
    source, credentials = publish(kind, files | {"README.md": b"x", "logs/x": b"x", "checkpoint-1/x": b"x"})
    with pytest.raises(AdapterError, match="Name the subfolder") as error:
        await store.fetch(source, credentials)
    pin = await store.fetch(str(error.value).rpartition(" as in ")[2], credentials)
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()

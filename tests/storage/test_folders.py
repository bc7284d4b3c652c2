import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from blake3 import blake3

from lorakeet.common.errors import AdapterError
from lorakeet.storage import listing
from lorakeet.storage.errors import RevisionLostError, SourceDeniedError, SourceNotFoundError
from lorakeet.storage.origins.folder import FolderOrigin
from lorakeet.storage.store import fetch_once
from tests.support.files import LFS_POINTER, WEIGHTS, adapter_bytes, left_in, read, write

pytestmark = pytest.mark.anyio


async def test_only_the_adapters_own_files_are_fetched(store, tmp_path):
    own = adapter_bytes() | {"tokenizer.json": b"t", "chat_template.jinja": b"c"}
    beside = dict.fromkeys(["optimizer.pt", "adapter_model.bin", "README.md", "checkpoint-1/x"], b"x")
    pin = await store.fetch(write(tmp_path / "a", own | beside), {})
    assert read(store.disk.folder(pin.revision)) == own


async def test_a_revision_is_the_digest_of_a_sorted_list_of_digests(store, tmp_path):
    files = adapter_bytes(size=9 << 20)
    lines = "".join(f"{blake3(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))
    pins = [await store.fetch(write(tmp_path / name, files), {}) for name in "ab"]
    assert {pin.revision for pin in pins} == {f"blake3:{blake3(lines.encode()).hexdigest()}"}
    assert len(left_in(store)) == 1


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        ([], SourceNotFoundError, "does not exist"),
        (["adapter_config.json", "adapters.safetensors"], AdapterError, "as MLX saves"),
        (
            ["adapter_config.json", "adapter_0.pt"],
            SourceNotFoundError,
            "only adapter_0.pt, adapter_config.json",
        ),
        (["checkpoint-5/x"], AdapterError, r"--lora-modules 'NAME=/.*/a/checkpoint-\*'"),
        (["notes.txt", "run/adapter_config.json"], SourceNotFoundError, "only notes.txt, run/"),
        (["adapter_config.json"], SourceNotFoundError, "no adapter_model.safetensors or adapter_model.bin"),
        ([WEIGHTS], SourceNotFoundError, "no adapter_config.json"),
        (["config.json", "model.safetensors"], AdapterError, "a whole model"),
        (["adapter_config.json", "config.json", "pytorch_model-1-of-2.bin"], AdapterError, "a whole model"),
        (
            ["adapter_config.json", "config.json", "training_args.bin", "checkpoint-7/x"],
            AdapterError,
            "checkpoint-7",
        ),
        (["checkpoint-1000/x", "checkpoint-500/x"], AdapterError, "checkpoint-500, checkpoint-1000"),
        ([f"checkpoint-{n}/x" for n in range(30)], AdapterError, "checkpoint-29 and 20 more"),
    ],
)
async def test_a_folder_without_an_adapter_says_what_it_holds(store, tmp_path, names, error, words):
    with pytest.raises(error, match=words):
        await store.fetch(write(tmp_path / "a", dict.fromkeys(names, b"x")), {})


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
async def test_a_git_lfs_pointer_is_named(store, tmp_path, name):
    with pytest.raises(AdapterError, match=f"{name} in .* is a Git LFS pointer"):
        await store.fetch(write(tmp_path / "a", adapter_bytes() | {name: LFS_POINTER}), {})
    assert left_in(store) == []


async def test_naming_the_file_says_to_name_the_folder(store, tmp_path):
    with pytest.raises(SourceNotFoundError, match="Name the folder"):
        await store.fetch(f"{write(tmp_path / 'a', adapter_bytes())}/{WEIGHTS}", {})


async def test_a_huge_config_is_refused_unread(store, tmp_path):
    source = write(tmp_path / "a", adapter_bytes())
    os.truncate(tmp_path / "a/adapter_config.json", listing.MAX_TEXT_BYTES + 1)
    with pytest.raises(AdapterError, match="larger than the limit"):
        await store.fetch(source, {})


async def test_links_are_followed_inside_a_claim_and_not_out_of_it(store, storage_paths, tmp_path):
    volume = tmp_path / "volume"
    write(volume / "v1", adapter_bytes())
    storage_paths.claims_dir.mkdir()
    (storage_paths.claims_dir / "models").symlink_to(volume)
    (volume / "latest").symlink_to("v1")
    assert await store.fetch("pvc://models/latest", {})

    (volume / "outside").symlink_to(write(tmp_path / "other", adapter_bytes(1)))
    (volume / "v1/tokenizer.json").symlink_to(tmp_path / "other" / WEIGHTS)
    for source in ("pvc://models/outside", "pvc://models/v1"):
        with pytest.raises(SourceDeniedError, match="link out of its claim"):
            await store.fetch(source, {})


@contextmanager
def not_as_root():
    """Root may read anything."""
    user = os.geteuid()
    os.seteuid(user or 65532)
    try:
        yield
    finally:
        os.seteuid(user)


async def test_a_file_that_the_pods_user_may_not_read_is_named_with_its_mode():
    with tempfile.TemporaryDirectory() as folder:
        Path(write(Path(folder), adapter_bytes())).chmod(0o755)
        Path(folder, WEIGHTS).chmod(0o200)
        origin = FolderOrigin(Path(folder), "the adapter")
        weights = (await origin.list()).files[WEIGHTS]
        words = rf"may not read {WEIGHTS} .* mode 0200 and belongs to user {os.geteuid()}\. Run `chmod"
        with not_as_root():
            with pytest.raises(SourceDeniedError, match=words):
                await anext(origin.read(weights))
            with pytest.raises(SourceDeniedError, match=words):
                origin.check_readable([weights])


async def test_a_claim_that_is_not_mounted_names_the_field(store):
    with pytest.raises(SourceNotFoundError, match=r"spec\.adapters\.claims"):
        await store.fetch("pvc://other/x", {})


@pytest.mark.parametrize("now", [adapter_bytes(1), {}, {"config.json": b"", "model.safetensors": b""}])
async def test_other_bytes_are_never_taken_for_the_pinned_ones(store, tmp_path, now):
    source = write(tmp_path / "a", adapter_bytes())
    pin = await store.fetch(source, {})
    assert not await store.source_changed(source, {}, pin)
    await store.disk.remove(pin.revision)
    shutil.rmtree(source)
    write(tmp_path / "a", now)
    assert await store.source_changed(source, {}, pin)
    with pytest.raises(RevisionLostError, match="no other server has it"):
        await store.restore(source, {}, pin, [])
    assert left_in(store) == []


async def test_the_same_bytes_written_again_still_match_their_pin(store, tmp_path):
    source = write(tmp_path / "a", adapter_bytes())
    pin = await store.fetch(source, {})
    await store.disk.remove(pin.revision)
    os.utime(tmp_path / "a" / WEIGHTS, (0, 0))
    await store.restore(source, {}, pin, [])
    assert read(store.disk.folder(pin.revision)) == adapter_bytes()


async def test_a_check_leaves_nothing_behind(storage_paths, tmp_path):
    async with fetch_once(write(tmp_path / "a", adapter_bytes()), storage_paths) as (_, folder):
        assert read(folder) == adapter_bytes()
    assert not folder.exists()
    assert not storage_paths.cache_dir.exists()

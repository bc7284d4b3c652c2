import gzip
import io
import random
import tarfile
from contextlib import closing, suppress

import pytest

from lorakeet.storage import layers, listing
from lorakeet.storage.errors import InvalidImageError
from tests.support.files import WEIGHTS, adapter_bytes
from tests.support.oci import layer, under


def unpack(folder, *archives):
    """The size of each path. The lowest layer comes first."""
    with closing(layers.Tree("it", layers.Scratch(folder, listing.is_adapter_file, 1 << 20))) as tree:
        for number, data in enumerate(reversed(archives)):
            tree.add_archive(io.BufferedReader(io.BytesIO(data)), str(number), len(data))
        return {path: member.size for path, member in tree.members.items()}


def test_no_path_or_link_of_a_layer_reaches_the_disk(tmp_path):
    entries = {"out": (tarfile.SYMTYPE, str(tmp_path)), f"out/{WEIGHTS}": b"x", f"{tmp_path}/{WEIGHTS}": b"x"}
    unpack(tmp_path / "scratch", layer(entries))
    assert [path.name for path in tmp_path.rglob("*")] == ["scratch"]


def test_upper_layers_delete_and_replace_what_is_below(tmp_path):
    lower = layer({"a/x": b"1", "ab/x": b"1", "b/x": b"1", "c/x": b"1", "d": b"1"})
    upper = layer({".wh.a": b"", "b/.wh..wh..opq": b"", "b/y": b"22", "c": b"22", "d": b"22"})
    assert unpack(tmp_path, lower, upper) == {"ab/x": 1, "b/y": 2, "c": 2, "d": 2}


@pytest.mark.parametrize(
    ("archive", "words"),
    [
        (lambda: layer({"models/../../x": b""}), "a path in it has '..'"),
        (lambda: layer({"padding": bytes(3 << 20)}), "more than 20 times its size"),
        (lambda: layer({WEIGHTS: bytes(2 << 20)}, compress=bytes), "more than the disk budget"),
        (lambda: layer({str(number): b"" for number in range(21)}), "more than 20 files"),
        (lambda: layer({f"{number}/{WEIGHTS}": b"" for number in range(6)}), "more than 5 files of adapters"),
        (lambda: layer({"x" * 100_000: b""}), "not a whole tar archive"),
        (lambda: layer(adapter_bytes())[:-600], "not a whole tar archive"),
        (lambda: gzip.compress(b"not an archive" * 100), "not a whole tar archive"),
        (lambda: b"\x28\xb5\x2f\xfd" + bytes(20), "compressed with zstd"),
    ],
)
def test_a_layer_past_a_limit_is_refused(tmp_path, monkeypatch, archive, words):
    for name, limit in {"EXPANSION_ALLOWANCE": 1 << 20, "MAX_ENTRIES": 20, "MAX_KEPT_FILES": 5}.items():
        monkeypatch.setattr(layers, name, limit)
    with pytest.raises(InvalidImageError, match=words):
        unpack(tmp_path, archive())


def test_limits_hold_for_an_image_as_a_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "EXPANSION_ALLOWANCE", 1 << 20)
    zeros = layer({"padding": bytes(700_000)})
    assert unpack(tmp_path, zeros)
    with pytest.raises(InvalidImageError, match="more than 20 times its size"):
        unpack(tmp_path, zeros, zeros)
    for sizes, words in (([1] * 513, "more than 512 layers"), ([1 << 20] * 2, "the disk budget")):
        with pytest.raises(InvalidImageError, match=words):
            layers.Tree("it", layers.Scratch(max_bytes=1000)).check_archives(sizes)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_damaged_archive_raises_nothing_but_our_error(tmp_path, compress):
    whole, rng, unpacked = layer(under("é" * 80, adapter_bytes(size=10)), compress), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(min(len(whole), 3000))] = rng.randrange(256)
        with suppress(InvalidImageError):
            unpack(tmp_path, bytes(damaged))
            unpacked += 1
    assert 0 < unpacked < 300

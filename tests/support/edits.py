"""Edits of a saved adapter, as trainers and users make them. Each edit is a function of its folder."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def tensors(change):
    def edit(folder):
        changed = change(load_file(folder / WEIGHTS))
        save_file({name: tensor.contiguous().clone() for name, tensor in changed.items()}, folder / WEIGHTS)

    return edit


def renamed(pattern, replacement):
    return tensors(
        lambda saved: {re.sub(pattern, replacement, name): tensor for name, tensor in saved.items()}
    )


def with_tensor(name, value):
    return tensors(lambda saved: saved | {name: value})


def config(**fields):
    return lambda folder: (folder / CONFIG).write_text(
        json.dumps(json.loads((folder / CONFIG).read_text()) | fields)
    )


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def pickled(change=dict, **options):
    def edit(folder):
        torch.save(change(load_file(folder / WEIGHTS)), folder / "adapter_model.bin", **options)
        (folder / WEIGHTS).unlink()

    return edit


def without(*fields):
    def edit(folder):
        saved = json.loads((folder / CONFIG).read_text())
        (folder / CONFIG).write_text(json.dumps({key: saved[key] for key in saved if key not in fields}))

    return edit


def edited(original, folder, *edits):
    shutil.copytree(original, folder)
    for edit in edits:
        edit(folder)
    return folder

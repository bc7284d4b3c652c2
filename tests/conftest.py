import os

import pytest
import torch

# Triton reads this as it is imported, which transformers does too.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # For tiny models, more threads only wait for one another.

from tests.support import interpreter, tiny
from tests.support.buckets import no_cloud_identity  # noqa: F401

interpreter.speed_up()
interpreter.complete()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, a folder's tests share one worker, and so their servers and their order."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory, tiny_model):
    forms = {
        "small": {"rank": 4},
        "large": {"rank": 27},
        "partial": {"rank": 8, "target_modules": ["q_proj", "v_proj"]},
    }
    return {
        name: tiny.save_adapter(tmp_path_factory.mktemp(name), tiny_model, seed=seed, **form)
        for seed, (name, form) in enumerate(forms.items())
    }

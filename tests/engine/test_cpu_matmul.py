"""Every route of the CPU's matmul, whichever CPU runs the tests."""

import pytest
import torch

from lorakeet.kernels.pytorch import matmul as module


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr(module, "_MKL_ON_AMD", torch.backends.mkldnn.is_available())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(37, 72), (2051, 515)])
def test_any_number_of_rows_gives_the_exact_result_in_a_contiguous_tensor(shape, dtype):
    torch.manual_seed(0)
    weight, bias = (torch.randn(shape) * shape[1] ** -0.5).to(dtype), torch.randn(shape[0]).to(dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    for num_rows in 0, 1, 2, 3, 4, 5, 8, 13, 32, 33:
        x = torch.randn(num_rows, shape[1] + 3).to(dtype)[:, 3:]
        for own_bias in None, bias:
            out = module.matmul(x, weight, own_bias)
            exact = x.double() @ weight.double().T + (0 if own_bias is None else bias.double())
            assert out.is_contiguous()
            torch.testing.assert_close(out, exact.to(dtype), atol=tolerance, rtol=0)


def test_onednn_sees_few_shapes_whatever_the_batch_size(monkeypatch):
    shapes = set()

    def record(left, right):
        shapes.add((left.shape, right.shape))
        return left @ right.T

    monkeypatch.setattr(module, "_MKL_ON_AMD", True)
    monkeypatch.setattr(module, "_onednn_linear", record)
    weight = torch.zeros(2048, 512)
    for num_rows in range(1, 100):
        module.matmul(torch.zeros(num_rows, 512), weight)
    assert len(shapes) == 4

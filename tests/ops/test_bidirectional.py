"""The kernel of an encoder's attention against its reference."""

import pytest
import torch

from graphcomp.custom_ops._attention import bidirectional

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("tokens", "length", "size", "dtype", "reach", "averages"),
    [
        (160, 70, 32, torch.float32, None, False),  # the last sequence is cut short
        (150, 150, 24, torch.float16, 5, True),
        (75, 2, 16, torch.float32, 5, False),  # more sequences than programs
        (1, 1, 64, torch.float16, None, True),
        pytest.param(1280, 300, 64, torch.bfloat16, 64, False, marks=pytest.mark.gpu),
        pytest.param(600, 512, 128, torch.float32, None, True, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_matches_its_reference(tokens, length, size, dtype, reach, averages):
    torch.manual_seed(0)
    q, k, v = torch.randn(tokens, 4, size, device=DEVICE).to(dtype).split([2, 1, 1], dim=1)
    is_key = torch.rand(tokens, device=DEVICE) < 0.7
    is_key[10:30] = False  # so that some queries see nothing
    others = is_key, torch.tensor([length], device=DEVICE)
    ours, expected = torch.full_like(q, torch.nan), torch.empty_like(q, dtype=torch.float64)

    bidirectional.with_kernel(q, k, v, *others, ours, 0.3, reach, averages)
    bidirectional.reference(q.double(), k.double(), v.double(), *others, expected, 0.3, reach, averages)
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(ours.double(), expected, rtol=tolerance, atol=tolerance)

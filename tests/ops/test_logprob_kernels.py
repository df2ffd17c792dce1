"""The kernels for log-probabilities give what a softmax and a top-k do."""

import pytest
import torch
from attention_rig import DEVICE

kernels = pytest.importorskip("graphcomp.custom_ops._sampling.logprob_kernels")

# NumPy, which the interpreter computes with, warns of infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [
        (21, torch.float32),
        (2500, torch.float16),
        pytest.param(128_256, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(50_257, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_kernels_equal_a_softmax_in_float64(vocabulary, dtype):
    torch.manual_seed(0)
    logits = (4 * torch.randn(4, vocabulary + 3, device=DEVICE)).to(dtype)[:, :vocabulary]
    logits[1, -15:] += 30  # the likeliest lie side by side
    logits[2, 5:] = -torch.inf
    logits[3] = 1
    tokens = logits.argmax(1)

    chosen, highest, ids = kernels.logprobs(logits, tokens, 20)

    exact = logits.double().log_softmax(1).float()  # a float32 sum of a whole vocabulary can be further off
    torch.testing.assert_close(highest, exact.topk(20).values)
    assert torch.equal(ids, logits.sort(descending=True, stable=True).indices[:, :20])
    assert torch.equal(chosen, highest[:, 0])
    torch.testing.assert_close(kernels.logprobs(logits, tokens * 0, 0), (exact[:, 0],))


@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_a_row_that_is_no_distribution_gives_nan_and_valid_ids(logit):
    logits = torch.zeros(2, 100, device=DEVICE)
    logits[0, 70] = logit

    chosen, _, ids = kernels.logprobs(logits, torch.tensor([3, 3], device=DEVICE), 20)

    assert chosen.isnan().tolist() == [True, False] and 0 <= ids.min() <= ids.max() < 100

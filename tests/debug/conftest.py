import pytest
import torch


@pytest.fixture(autouse=True)
def inference(empty_cache):
    torch.manual_seed(0)
    with torch.no_grad():
        yield

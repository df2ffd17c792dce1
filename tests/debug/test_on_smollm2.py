import pytest
import torch

import graphcomp
from graphcomp.custom_ops import Batch, KVCache, TorchBackend
from graphcomp.models import Engine


@pytest.mark.hub
def test_smollm2_is_explained_without_inductor_and_verifies(monkeypatch):
    engine = Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", cache_tokens=256)
    body, args = engine.model.body, (torch.tensor([504, 3575, 282, 4649, 314]), torch.arange(5))
    backend = TorchBackend(KVCache(body, 4, block_size=16, dtype=torch.float32, device="cpu"))

    with graphcomp.forward_context(batch=Batch([[1]], [0], [5]), attention=backend):
        with monkeypatch.context() as patch:
            calls = []
            patch.setattr("graphcomp._torch.inductor.generate", lambda *args: calls.append(args))
            explained = graphcomp.explain(body, args)
        verified = graphcomp.verify(body, args, fusion=False)  # the interpreter takes no layer this large

    assert explained.ok and not calls, explained
    assert "31 pieces, 3 distinct; 30 cuts" in str(explained)
    assert verified.ok and "compiled: matches\n" in str(verified), verified

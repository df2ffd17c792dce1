"""The layer and its op: tracing, gradients, refusals, and the backend contract."""

import pytest
import torch
from attention_rig import HOOKS, Rig

import graphcomp
from graphcomp import GraphcompError
from graphcomp.custom_ops import Attention, AttentionBackend, TorchBackend, default_backend


@pytest.fixture
def rig():
    return Rig(TorchBackend, Attention(2, 4, 2, 8))


def test_one_trace_serves_every_token_count(rig):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda qkv: rig.layer(*qkv.split([32, 16, 16], 1)), backend=keep, fullgraph=True)
    for tokens in (5, 9):
        batch = rig.batch([(3, tokens)])
        qkv = rig.inputs(batch)
        torch._dynamo.mark_dynamic(qkv, 0)
        with rig.context(batch):
            rig.assert_output(compiled(qkv), rig.expect(batch, qkv)[0])
    assert len(graphs) == 1
    assert "unified_attention_with_output" in graphs[0].code


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize("direct", [False, True])
def test_forward_works_with_gradients_and_backward_refuses(rig, direct):
    batch = rig.batch([(3, 2)])
    qkv = rig.inputs(batch).requires_grad_()
    if direct:
        output = rig.random(2, 32)
        with rig.context(batch):
            torch.ops.graphcomp.unified_attention_with_output(*qkv.split(rig.widths, 1), output, True, 2)
    else:
        output = rig.run(batch, qkv)
    rig.assert_output(output, rig.expect(batch, qkv.detach())[0])
    assert not rig.pages[0].requires_grad
    with pytest.raises(GraphcompError, match="no gradient"):
        (output.sum() + qkv.sum()).backward()


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        rig = Rig(TorchBackend, Attention(0, 1, 1, 8))
    rig.check(rig.batch([(3, 2)]))


def test_a_wrong_call_is_refused(rig):
    batch = rig.batch([(3, 2)])
    q, k, v = rig.inputs(batch).split(rig.widths, 1)
    with pytest.raises(GraphcompError, match="forward_context"):
        rig.layer(q, k, v)
    for layer, inputs, message in [
        (rig.layer, (q[:1], k[:1], v[:1]), "got 1 tokens, but the batch describes 2"),
        (rig.layer, (q, k, q), r"v of shape \[2, 16\]"),
        (rig.layer, (q, k.half(), v), r"k as torch\.float16"),
        (Attention(7, 4, 2, 8), (q, k, v), "no layer 7"),
    ]:
        with rig.context(batch), pytest.raises(GraphcompError, match=message):
            layer(*inputs)


def test_bad_or_changed_settings_are_refused(rig):
    with pytest.raises(GraphcompError, match="multiple of kv_heads"):
        Attention(0, 4, 3, 8)
    with pytest.raises(GraphcompError, match="window must be"):
        Attention(0, 4, 2, 8, window=0)
    with pytest.raises(GraphcompError, match="window cannot change"):
        rig.layer.window = 4


def test_a_backend_refuses_a_setting_that_it_does_not_list():
    class Windowed(AttentionBackend):
        supported_settings = ("window",)

    Rig(Windowed, Attention(0, 1, 1, 8, scale=2.0, window=3))
    with pytest.raises(GraphcompError, match=r"Windowed does not implement .* layer 4 has logit_cap=5"):
        Rig(Windowed, Attention(4, 1, 1, 8, logit_cap=5))


@pytest.mark.parametrize("setting", [{"chunk": 8}, {"sinks": True}], ids=str)
def test_a_backend_that_lists_no_settings_gets_no_chunks_or_sinks(setting):
    with pytest.raises(GraphcompError, match=f"`{next(iter(setting))}`"):
        Rig(AttentionBackend, Attention(0, 1, 1, 8, **setting))


@pytest.mark.parametrize(
    ("has_sinks", "size", "message"),
    [(False, 2, "sinks=True"), (True, None, "got none"), (True, 3, r"\[3\]")],
)
def test_sinks_must_fit_the_layer(has_sinks, size, message):
    rig = Rig(TorchBackend, Attention(0, 2, 1, 8, sinks=has_sinks))
    rig.sinks, batch = size and rig.random(size), rig.batch([(0, 2)])
    with pytest.raises(GraphcompError, match=message):
        rig.run(batch, rig.inputs(batch))


@torch.no_grad()
@pytest.mark.parametrize("mode", ["piecewise", "full"])
def test_a_replay_reads_the_sinks_as_they_are_now(mode):
    rig = Rig(default_backend, Attention(0, 2, 1, 32, sinks=True))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.sinks = rig.layer, torch.nn.Parameter(rig.sinks)

        def forward(self, qkv):
            return self.layer(*(2 * qkv).split(rig.widths, 1), sinks=self.sinks) + 1

    model = graphcomp.compile(Model(), dynamic={"qkv": 0}, compiler="eager", mode=mode, strict=True)
    for _ in range(4):
        rig.sinks -= 1
        batch = rig.batch([(9, 1), (3, 1), (0, 1)])
        qkv = rig.inputs(batch)
        expected, _ = rig.expect(batch, qkv)
        with rig.context(batch):
            rig.assert_output(model(qkv / 2), expected + 1)
    assert graphcomp.stats(model).replays


def test_a_backend_is_prepared_once_per_batch_and_needs_no_capture_hooks():
    calls = []

    class Logging(AttentionBackend):
        def prepare(self, batch):
            calls.append("prepare")

        def forward(self, *arguments):
            calls.append("forward")

    rig = Rig(Logging, Attention(0, 1, 1, 8))
    first, second = rig.batch([(0, 2)]), rig.batch([(0, 2)])
    for batch in (first, first, second):
        rig.run(batch, rig.inputs(batch))
    assert calls == ["prepare", "forward", "forward", "prepare", "forward"]
    with rig.context(first) as context:
        assert HOOKS.key(context) is None
        with pytest.raises(NotImplementedError, match="prepare_graph"):
            HOOKS.prepare(context, 4)

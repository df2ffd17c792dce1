"""`torch.compile(backend="graphcomp")`, where Dynamo owns tracing and guards."""

import gc
import importlib.metadata
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp._compile.backend import backend
from graphcomp._runtime.recordable import Recording
from tests.compiler.kit import DEVICE, Stack, assert_same, graphed, ids, rows, running_sum, seen

GRAPHS = {"compiler": "eager", "mode": "piecewise", "capture_sizes": (4, 8)}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(target, dynamic=None, **options):
    return torch.compile(target, backend=backend, dynamic=dynamic, options=GRAPHS | options)


@pytest.mark.slow
def test_the_name_is_found_with_no_import_of_ours():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="graphcomp"):
        pytest.skip("graphcomp is not installed")
    script = (
        "import torch\n"
        "double = torch.compile(lambda x: 2 * x, backend='graphcomp', options={'compiler': 'eager'})\n"
        "assert double(torch.ones(2)).tolist() == [2, 2]"
    )

    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_any_size_matches_eager_and_a_split_op_sees_the_real_tokens(dynamic):
    eager = Stack(running_sum)
    model = compiled(eager, dynamic, strict=True)

    for tokens in (3, 5, 1, 6, 11):
        seen.clear()
        assert_same(model, eager, ids(tokens))
        assert set(seen) == {tokens}


def test_graph_breaks_keep_their_side_effects():
    log = []

    def function(x):
        y = x.sin()
        log.append(y.sum().item())
        return (y.cos() if y.sum() > 0 else y.exp()), x.shape[0]

    for x in (rows(3).abs().tanh(), -rows(5).abs().tanh()):
        assert_same(compiled(function, padding="never"), function, x)
    assert len(log) == 12


def fill_after_a_break(x, cache):
    row, (q, k) = cache[1], (both := x * 2).chunk(2, 1)
    torch._dynamo.graph_break()
    q.mul_(3)
    row.add_(k[0])
    return both


def sine_with_a_break(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y


@pytest.mark.filterwarnings("ignore:.*(compiled in parts|padding could change)")
@pytest.mark.parametrize("make", [compiled, graphed])
def test_views_still_share_memory_after_a_graph_break(make):
    function, ours, theirs = make(fill_after_a_break), *torch.zeros(2, 2, 4, device=DEVICE)
    for tokens in (3, 3, 3, 3, 2, 2, 2):
        x = rows(tokens)
        torch.testing.assert_close((function(x, ours), ours), (fill_after_a_break(x, theirs), theirs))


@pytest.mark.filterwarnings("ignore:.*compiled in parts")
@pytest.mark.parametrize("make", [compiled, graphed])
def test_a_part_that_runs_twice_in_a_call_keeps_its_first_result(make):
    def function(x):
        return sine_with_a_break(x) - sine_with_a_break(x * 2)

    assert_same(make(function, copy_outputs=False), function, rows(3), calls=5)


def test_results_may_be_expanded_or_views_with_their_bases_layout():
    def function(x):
        q, k = x.chunk(2, 1)
        y, mask = x * 2, (x[:, :1] + 1).expand(-1, 8)
        same, keys = y.view(y.shape), k.view_as(q)
        torch._dynamo.graph_break()
        return y, same.unsqueeze_(0), mask, keys

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shape in place")
        assert_same(compiled(function), function, rows(3))


def test_a_view_of_another_type_is_not_turned_into_a_copy():
    function = compiled(lambda x: (x + 1, x.view(torch.int32)), strict=True)
    for x in (rows(3) for _ in range(4)):
        assert function(x)[1].data_ptr() == x.data_ptr()


def test_a_deleted_model_is_freed_with_its_graphs(mode):
    def recordings():
        gc.collect()
        return sum(type(each) is Recording for each in gc.get_objects())

    before, eager, other = recordings(), Stack(), Stack()
    model, survivor = compiled(eager, mode=mode), compiled(other, mode=mode)  # Dynamo gives them one entry
    assert_same(model, eager, ids(3))
    assert_same(survivor, other, ids(3))
    weight = weakref.ref(eager.embedding.weight.untyped_storage())

    del model, eager

    assert recordings() == before + 1 and weight() is None
    assert_same(survivor, other, ids(3))


def test_a_name_in_split_ops_that_is_misspelt_or_missed_is_reported():
    with pytest.raises(Exception, match="kit::shfit, but no such op"):
        compiled(lambda x: x + 1, split_ops=["kit::shfit"])(rows(3))
    with pytest.warns(graphcomp.GraphcompWarning, match="aten::softmax, but that cuts nothing"):
        compiled(lambda x: x.softmax(1), split_ops=["aten::softmax"])(rows(3))
    compiled(lambda x: torch.ops.aten.softmax(x, 1), split_ops=["aten::softmax"], strict=True)(rows(3))


def test_floats_and_integers_that_change_are_followed():
    def function(x, scale, shift):
        return x * scale + shift

    ours = compiled(function, padding="never", strict=True)
    for scale, shift in ((0.5, 1), (1.5, 2), (2.5, 0), (3.5, -4), (0.25, 7)):
        assert_same(ours, function, rows(3), scale, shift)


def test_a_changed_input_and_replaced_weights_are_seen():
    layer, x = nn.Linear(8, 8).to(DEVICE), rows(3)
    model, start = compiled(lambda x: layer(x.add_(1))), x.clone()

    for _ in range(2):
        for _ in range(4):
            torch.testing.assert_close(model(x), layer(x))
        layer.weight = nn.Parameter(rows(8))
    torch.testing.assert_close(x, start + 8)


def test_gradients_are_right_with_a_warning():
    x = rows(3).requires_grad_()

    with torch.enable_grad(), pytest.warns(graphcomp.GraphcompWarning, match="gradients"):
        compiled(lambda x: x.sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"options": {"dynamic": {"x": 0}}}, "dynamic needs graphcomp.compile"),
        ({"options": {"frozen": True}}, "frozen needs graphcomp.compile"),
        ({"options": {"compiler": None}}, "compiler=None needs graphcomp.compile"),
        ({"options": {"max_autotune": True}}, "Unknown option"),
        ({"mode": "reduce-overhead"}, "is Inductor's"),
    ],
)
def test_options_that_do_not_apply_are_refused(given, cause):
    with pytest.raises(Exception, match=cause):  # Dynamo wraps a backend's errors in its own
        torch.compile(lambda x: x + 1, backend=backend, **given)(rows(2))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_a_trained_model_matches_eager(name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    is_text = "bert" in name
    loader = transformers.AutoModel if is_text else transformers.AutoModelForImageClassification
    eager = loader.from_pretrained(name).to(DEVICE)
    x = torch.randint(1000, 2000, (2, 9)) if is_text else torch.randn(1, 3, 224, 224)

    model, expected = compiled(eager, strict=True), eager(x.to(DEVICE))[0]

    for _ in range(3):
        torch.testing.assert_close(model(x.to(DEVICE))[0], expected, rtol=1e-3, atol=1e-3)

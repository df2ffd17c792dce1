"""Growing and verifying a tree: the references follow a worked case, and the kernels the references."""

import pytest
import torch
from attention_rig import DEVICE

from graphcomp.custom_ops._drafting import drafting, lookup, verifying
from graphcomp.custom_ops._drafting.drafting import Draft
from graphcomp.custom_ops._drafting.records import PAST_END, Thresholds, Tree
from graphcomp.custom_ops._sampling.sample import NO_TOKEN, Sampling, sample_reference

drafting_kernels = pytest.importorskip("graphcomp.custom_ops._drafting.drafting_kernels")
lookup_kernels = pytest.importorskip("graphcomp.custom_ops._drafting.lookup_kernels")
verifying_kernels = pytest.importorskip("graphcomp.custom_ops._drafting.verifying_kernels")

# NumPy, which the interpreter computes with, warns of infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REFERENCES = (
    drafting.expand_reference,
    drafting.select_reference,
    verifying.accept_reference,
    verifying.relax_reference,
)
KERNELS = (
    drafting_kernels.expand,
    drafting_kernels.select,
    verifying_kernels.accept,
    verifying_kernels.relax,
)
both = pytest.mark.parametrize("ops", [REFERENCES, KERNELS], ids=["references", "kernels"])


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def grow(ops, logits, *, width, nodes, lengths, vocabulary=None):
    """The frontier of each later step, and then the tree. `logits` are those of each step."""
    draft = Draft(torch.full_like(lengths, 3), steps=len(logits), width=width)
    draft._expand, draft._select = ops[:2]
    draft.expand(logits[0], vocabulary)
    frontiers = []
    for rows in logits[1:]:
        frontiers.append(draft.advance(lengths))
        draft.expand(rows, vocabulary)
    return *frontiers, draft.best(nodes, lengths)


def distribution(*rows):
    """Logits over 32 tokens. What a row does not name is spread evenly."""
    odds = [
        [row.get(token, (1 - sum(row.values())) / (32 - len(row))) for token in range(32)] for row in rows
    ]
    return tensor(odds).log()


def worked_tree(ops, requests=1):
    first, second = distribution({10: 0.6, 11: 0.3}), distribution({20: 0.7, 21: 0.2}, {22: 0.5, 23: 0.1})
    logits = [rows.repeat(requests, 1) for rows in (first, second)]
    return grow(ops, logits, width=2, nodes=5, lengths=tensor([7] * requests))[-1]


def settings(rows, temperature=1.0, top_k=None, top_p=None):
    columns = (None if value is None else tensor([value] * rows) for value in (temperature, top_k, top_p))
    return Sampling(*columns, torch.arange(rows, device=DEVICE), tensor([7] * rows))


@both
def test_the_worked_tree(ops):
    tree = worked_tree(ops)

    assert tree.tokens.tolist() == [[3, 10, 11, 20, 22]]
    assert tree.positions.tolist() == [[7, 8, 8, 9, 9]]
    parents = tree.parents[0].tolist()
    children = [[child for child in range(5) if parents[child] == node] for node in range(5)]
    assert [next(iter(each), -1) for each in children] == [1, 3, 4, -1, -1]
    assert [next((n for n in range(at + 1, 5) if parents[n] == parents[at]), -1) for at in range(5)] == [
        -1,
        2,
        -1,
        -1,
        -1,
    ]
    assert [row.nonzero()[:, 0].tolist() for row in tree.visible[0]] == [
        [0],
        [0, 1],
        [0, 2],
        [0, 1, 3],
        [0, 2, 4],
    ]


@both
def test_the_worked_tree_is_verified_greedily(ops):
    choices = tensor([[11, 20, 22, 5, 9], [10, 21, 22, 5, 9], [20, 20, 22, 5, 9]]).flatten()

    accepted = ops[2](worked_tree(ops, requests=3), choices, 2)

    assert accepted.rows.tolist() == [[0, 2, 4], [5, 6, 6], [10, 10, 10]]
    assert accepted.emitted.tolist() == [[11, 22, 9], [10, 21, PAST_END], [20, PAST_END, PAST_END]]
    assert accepted.following.tolist() == [[11, 22, 9], [10, 21, 21], [20, 20, 20]]
    assert accepted.counts.tolist() == [2, 1, 0]


@both
@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_a_node_with_no_distribution_ends_the_path_at_any_threshold(ops, logit):
    tree, sampling = worked_tree(ops), settings(5)
    logits = distribution({11: 0.999999}, {5: 0.999}, {22: 0.999}, *[{5: 0.999}] * 2)
    logits[2, 3] = logit

    choices = ops[3](tree, sample_reference(logits, *sampling), logits, sampling, Thresholds(single=0.1))
    accepted = ops[2](tree, choices, 2)

    assert accepted.emitted.tolist() == [[11, NO_TOKEN, PAST_END]]
    assert accepted.following.tolist() == [[11, 0, 0]]


@both
@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        (Thresholds(), 11),
        (Thresholds(acc=0.5), 10),
        (Thresholds(single=0.49), 10),
        (Thresholds(single=0.51), 11),
    ],
)
def test_the_worked_tree_is_sampled(ops, thresholds, expected):
    # Drawing 11 puts the root's uniform between 0.5 and 0.8.
    logits, choices = distribution({10: 0.5, 11: 0.3}, *[{5: 0.999}] * 4), tensor([11, 5, 5, 5, 5])

    assert ops[3](worked_tree(ops), choices, logits, settings(5), thresholds).tolist() == [
        expected,
        5,
        5,
        5,
        5,
    ]


@pytest.mark.parametrize(
    ("thresholds", "ten", "eleven"),
    [(Thresholds(), 0.2, 0.3), (Thresholds(acc=0.8), 0.25, 0.375), (Thresholds(single=0.25), 0.2, 0.8)],
)
def test_children_are_accepted_as_often_as_the_rule_says(thresholds, ten, eleven):
    requests = 4000
    logits = distribution({10: 0.2, 11: 0.3, 12: 0.4}).repeat(5 * requests, 1)
    sampling = settings(5 * requests)
    tree, drawn = worked_tree(REFERENCES, requests), sample_reference(logits, *sampling)

    choices = verifying.relax(tree, drawn, logits, sampling, thresholds)[::5]

    # What the children leave goes to the other tokens in proportion. 0.03 is four standard errors.
    shares = [(choices == token).float().mean().item() for token in (10, 11, 12)]
    assert shares == pytest.approx([ten, eleven, (1 - ten - eleven) * 0.8], abs=0.03)
    assert thresholds != Thresholds() or torch.equal(choices, drawn[::5])


@pytest.mark.sanitize
@pytest.mark.parametrize(("steps", "width", "nodes", "size"), [(1, 1, 2, 7), (3, 3, 17, 1100), (2, 5, 9, 50)])
def test_kernels_grow_and_verify_as_the_references(steps, width, nodes, size):
    torch.manual_seed(0)
    logits = [3 * torch.randn(2 * (width if step else 1), size, device=DEVICE) for step in range(steps)]
    shape = {"width": width, "nodes": nodes, "lengths": tensor([5, 700])}
    vocabulary = torch.randperm(size, device=DEVICE)

    trees = grow(KERNELS, logits, **shape, vocabulary=vocabulary)

    torch.testing.assert_close(trees, grow(REFERENCES, logits, **shape, vocabulary=vocabulary))
    tree, target = trees[-1], torch.randn(2, nodes, size, device=DEVICE)
    target = target.scatter_add(
        2, tree.tokens[:, None].expand(-1, nodes, -1), target[..., :nodes] + 4
    ).flatten(0, 1)
    sampling = settings(2 * nodes, 0.9, top_p=0.9 if size == 7 or DEVICE == "cuda" else None)
    sampling.temperature[1] = 0
    arguments = (tree, sample_reference(target, *sampling), target, sampling, Thresholds(0.3, 0.4))
    choices = verifying_kernels.relax(*arguments)
    assert torch.equal(choices, verifying.relax_reference(*arguments))
    torch.testing.assert_close(KERNELS[2](tree, choices, steps), REFERENCES[2](tree, choices, steps))


@both
@pytest.mark.parametrize("logit", [0.0, torch.nan, torch.inf, -torch.inf])
def test_any_logits_give_a_tree(ops, logit):
    logits = [torch.full((rows, 9), logit, device=DEVICE) for rows in (1, 2, 2)]
    logits[0][0, 4] = 100  # so that children tie with their parents

    tree = Tree(*(part[0] for part in grow(ops, logits, width=2, nodes=9, lengths=tensor([0]))[-1]))

    assert tree.parents[0] == -1 and all(0 <= tree.parents[node] < node for node in range(1, 9))
    assert torch.equal(tree.positions[1:], tree.positions[tree.parents[1:]] + 1)
    assert 0 <= tree.tokens.min() <= tree.tokens.max() < 9


@pytest.mark.gpu
def test_the_largest_tree_grows_from_a_real_vocabulary():
    torch.manual_seed(0)
    logits = [4 * torch.randn(3 * (10 if step else 1), 128_256, device=DEVICE) for step in range(8)]
    shape = {"width": 10, "nodes": 128, "lengths": tensor([1, 2, 3])}

    torch.testing.assert_close(grow(KERNELS, logits, **shape), grow(REFERENCES, logits, **shape))


@pytest.mark.parametrize(
    "look_up", [lookup.look_up_reference, lookup_kernels.look_up], ids=["reference", "kernel"]
)
def test_lookup_proposes_what_followed_the_longest_and_latest_match(look_up, monkeypatch):
    def by_hand(text):
        def match(end):
            most = min(end + 1, lookup.LONGEST)
            return next((back for back in range(most) if text[end - back] != text[-1 - back]), most)

        length, end = max((match(end), end) for end in range(len(text) - 1))
        return (text[end + 1 :] * 5)[:5], length

    if DEVICE == "cpu":
        monkeypatch.setattr(lookup_kernels, "_TILE", 16)
    generator, longest = torch.Generator().manual_seed(0), 50 if DEVICE == "cpu" else 5000
    wanted = [torch.randint(3, (n,), generator=generator).tolist() for n in (9, 17, 33, longest)]
    wanted += [[1, 1], [1, 2], list(range(40)), [at % 7 for at in range(50)], [*range(20), 3, *range(20)]]
    pages = longest // 8 + 1
    tables = torch.randperm(len(wanted) * pages, generator=generator).view(-1, pages).to(DEVICE)
    texts = torch.full((tables.numel(), 8), 99, device=DEVICE)
    counts = [request % min(3, len(text) - 1) for request, text in enumerate(wanted)]
    old = [text[: -count - 1] for text, count in zip(wanted, counts, strict=True)]
    for table, text in zip(tables, old, strict=True):
        texts[table] = tensor(text + [99] * (8 * pages - len(text))).view(-1, 8)
    following = [(text[-count - 1 :] * 3)[:3] for text, count in zip(wanted, counts, strict=True)]

    proposals, matches = look_up(  # the last request is padding
        tensor([len(text) - 1 for text in old] + [0]),
        tensor([*following, [5, 5, 5]]),
        tensor([*counts, 2]),
        texts,
        torch.cat((tables, torch.full_like(tables[:1], -1))).int(),
        5,
    )

    assert list(zip(proposals.tolist(), matches.tolist(), strict=True)) == [
        *map(by_hand, wanted),
        ([0] * 5, 0),
    ]
    assert [[each for each in text if each != 99] for text in texts[tables].flatten(1).tolist()] == wanted

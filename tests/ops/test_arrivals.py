"""Counters in uninitialised memory."""

import pytest
import torch
import triton
import triton.language as tl

from graphcomp._codegen.launch import launch
from graphcomp.custom_ops._arrivals import FRESH, arrive, look

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def add_up(counters, posts, totals, PROGRAMS: tl.constexpr):
    group, member = tl.program_id(1), tl.program_id(0)
    found = look(counters + group)
    tl.store(posts + group * PROGRAMS + member, member + 1)
    if arrive(counters + group, found, PROGRAMS):
        everyone = tl.load(posts + group * PROGRAMS + tl.arange(0, PROGRAMS), cache_modifier=".cg")
        tl.atomic_add(totals + group, tl.sum(everyone))


@pytest.mark.parametrize("programs", [2, 16])
def test_exactly_one_program_is_last_and_sees_all_whatever_the_counter_held(programs):
    strays = [0, 1, programs - 1, -1, FRESH.value - 1, FRESH.value, FRESH.value + programs]
    counters = torch.tensor(strays * (5000 if DEVICE == "cuda" else 1), device=DEVICE)
    for _ in range(2):
        posts, totals = torch.zeros(2, len(counters) * programs, dtype=torch.int32, device=DEVICE)
        launch(add_up, (programs, len(counters)), counters, posts, totals, PROGRAMS=programs)
        assert (totals[: len(counters)] == sum(range(programs + 1))).all() and not counters.any()

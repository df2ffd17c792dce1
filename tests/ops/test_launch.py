"""Our kernels are compiled once for each kind of launch, and a later process loads them."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SCRIPT = """
import sys, torch, triton, triton.language as tl
from graphcomp._codegen.launch import launch

@triton.jit
def add(target, sources, count, amount, WIDTH: tl.constexpr):
    source, at = sources[1][0], tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(source + at, at < count) + amount, at < count)

if "warm" in sys.argv:
    triton.compile = None
# The first launch may assume that addresses and integers are multiples of 16, and the others may not.
for start, count, amount in ((0, 512, 16), (1, 512, 16), (0, 509, 16), (0, 512, 2**40), (0, 512, 16)):
    source, target = torch.arange(1024, device="cuda")[start:], torch.zeros(1024, device="cuda").long()
    launch(add, (1,), target, (None, (source,)), count, amount, WIDTH=1024)
    assert torch.equal(target[:count], source[:count] + amount) and not target[count:].any()
"""


def test_each_kind_of_launch_has_its_own_kernel_and_a_warm_start_compiles_none(empty_cache, tmp_path):
    (script := tmp_path / "launches.py").write_text(f"import sys; sys.path.insert(0, '.')\n{SCRIPT}")
    for state in ("cold", "warm"):
        subprocess.run([sys.executable, script, state], cwd=Path(__file__).parents[2], check=True)
        assert len(list(empty_cache.glob("*.entry"))) == 4

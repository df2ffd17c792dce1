"""Each test starts a new process, free of the interpreter and of what other tests have imported."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 99), (90, 227)])
@pytest.mark.slow
def test_kernels_compile_with_no_gpu(capability, shared_kib):
    pytest.importorskip("triton")
    lines = python(ROOT / "tests/ops/compile_kernels.py", str(capability)).splitlines()
    kernels = [json.loads(line) for line in lines]
    plain = {"address_kernel", "copy_node_kernel", "copy_kernel"}  # which are no dependent launches anywhere
    plain |= {"convolution_kernel", "solve_kernel", "scan_kernel", "gated_norm_kernel", "_look_up_kernel"}
    plain |= {"_groups_kernel", "_logprobs_kernel"}
    assert len({kernel["name"] for kernel in kernels}) == 12 + len(plain)
    for kernel in kernels:
        assert kernel["shared"] <= shared_kib * 1024, kernel
        assert kernel["waits"] == (capability >= 90 and kernel["name"] not in plain), kernel


def test_the_manuals_example_runs_without_triton_dynamo_or_cuda():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.DOTALL)[1]
    before = "import sys; sys.modules['triton'] = None\n"
    after = "assert not torch.cuda.is_initialized() and 'torch._dynamo' not in sys.modules"
    python("-c", before + example + after)
